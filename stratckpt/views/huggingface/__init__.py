"""Hugging Face models, seen as MindFormers' runs, and runs seen as Hugging Face models."""
