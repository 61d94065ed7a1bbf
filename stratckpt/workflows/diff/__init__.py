"""`diff`: two jobs' strategies, or two runs' values."""
