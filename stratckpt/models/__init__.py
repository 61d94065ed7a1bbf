"""What stratckpt knows of particular networks. Each family is one file in `families/`."""

from stratckpt.models.family import Family, Weight
from stratckpt.models.forward import Trainer
from stratckpt.models.model import NAMING_OPTIONS, ROW_ORDER_OPTIONS, Model, Parameter

__all__ = [
    "NAMING_OPTIONS",
    "ROW_ORDER_OPTIONS",
    "Family",
    "Model",
    "Parameter",
    "Trainer",
    "Weight",
]
