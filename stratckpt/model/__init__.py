"""Strategy and group files as they were written, valid or not, so that all faults can be told."""
