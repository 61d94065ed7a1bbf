"""Saved training state as whole tensors, whatever form it has on disk, and the checks on it."""
