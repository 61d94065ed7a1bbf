"""Results as text, JSON and pictures. Only this package and `cli` print."""
