"""Writing weights in other layouts: plan the files, check the source, then move raw bytes."""
