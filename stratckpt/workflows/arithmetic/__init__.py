"""Merging adapters, averaging and quantizing. `steps` has their order."""
