"""Convolutions cut on H or W: their geometry, the compiler's checks, halos and search."""
