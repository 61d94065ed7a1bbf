"""Ways to see a checkpoint: under other names, in another row order, or edited."""
