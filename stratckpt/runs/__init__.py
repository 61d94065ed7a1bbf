"""Saved training state in any of its forms, as one `Checkpoint` of whole tensors."""
