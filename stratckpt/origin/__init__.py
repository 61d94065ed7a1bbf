"""What saved a checkpoint, and the evidence for it.

`facts.origin_of` is the one place that works it out. Each other module here reads one fact.
"""
