"""What stratckpt knows of particular networks. Each family is one file of data in `families/`."""

from stratckpt.models.family import Family, Trainer, Weight
from stratckpt.models.model import Model, Parameter

__all__ = ["Family", "Model", "Parameter", "Trainer", "Weight"]
