"""`validate`: the rules, one module per family, and the walk that applies them."""
