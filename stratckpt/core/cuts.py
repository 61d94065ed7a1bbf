"""An operator's strategy, as strategy files store it and as inference takes it."""

OperandCuts = tuple[int, ...]
"""How many parts each dim of one tensor is cut into."""
OperatorCuts = tuple[OperandCuts, ...]
"""The cuts of each input."""
