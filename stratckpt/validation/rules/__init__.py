"""The rules. Their docstrings are what `stratckpt rules` and docs/rules.md say."""
