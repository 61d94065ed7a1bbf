"""Moving a tensor from one layout to another over the same ranks."""
