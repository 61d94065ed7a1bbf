"""The forms that an output can take. Each only lists files and what goes in them."""
