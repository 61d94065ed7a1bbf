"""MindFormers' Checkpoint 2.0."""
