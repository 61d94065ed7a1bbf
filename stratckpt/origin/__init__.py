"""What saved a checkpoint, and the evidence for it."""
