"""MindSpore's .ir graph dumps, and the overlap that their backward passes allow."""
