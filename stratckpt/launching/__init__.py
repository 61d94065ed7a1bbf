"""The job that an output is for: whether it fits, and how to launch it."""
