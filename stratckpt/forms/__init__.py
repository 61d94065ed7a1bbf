"""The kinds of folder that hold a run. Each is recognised, opened and planned in one place."""
