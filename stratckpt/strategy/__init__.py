"""Strategy and group files: what they say, valid or not, and their two encodings."""
