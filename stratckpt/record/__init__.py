"""What an output folder says about itself: its source, its checksums, and whether it is whole."""
