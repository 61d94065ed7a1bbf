"""Whether a checkpoint's files are complete, intact, and cut as its strategy says."""
