"""Weight files: their headers as an index of byte ranges, and the framing of new ones."""
