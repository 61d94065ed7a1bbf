"""Tools for MindSpore's parallel-strategy checkpoints."""

__version__ = "0.1.0"
