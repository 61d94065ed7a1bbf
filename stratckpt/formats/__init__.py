"""Strategy files, group files and other small documents, to and from bytes."""
