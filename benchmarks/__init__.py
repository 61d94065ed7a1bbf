"""Run from the repository's root, as `python -m benchmarks.speed`. See docs/performance.md."""
