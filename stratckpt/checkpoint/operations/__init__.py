"""The operations of computed tensors: the only code that changes a value.

They import numpy, which plain copies do without, so `views.building` imports them late.
"""
