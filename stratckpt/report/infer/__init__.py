"""The reports of `stratckpt infer`. Each module has `document` for JSON and `show` for text."""
