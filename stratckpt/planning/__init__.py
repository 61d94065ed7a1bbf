"""Where each tensor goes, and which files that makes. Pure: no I/O."""
