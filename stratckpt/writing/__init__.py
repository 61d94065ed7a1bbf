"""Carrying out a plan: check the source, write the files, and commit them."""
