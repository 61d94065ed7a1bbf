"""The layouts and subgraphs that MindSpore's compiler derives from an operator's strategy."""

from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.infer import possible_input_layouts
from stratckpt.operators.names import group_name

__all__ = ["CaseError", "Refused", "group_name", "possible_input_layouts"]
