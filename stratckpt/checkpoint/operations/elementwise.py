"""Operations whose every element is made from the same element of each input."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import fsum

import numpy as np

from stratckpt.checkpoint.computed import Operand, Operation
from stratckpt.checkpoint.model import Tensor
from stratckpt.errors import StratckptError
from stratckpt.weights.casting import Rounding, Scratch, arithmetic, chunks_of, precision_for
from stratckpt.weights.numbers import Array, as_numbers, is_floating, number_type


@dataclass(frozen=True)
class Cast(Operation):
    """Floats to the nearest of another type, or integers to another width. Overflow raises."""

    code = "cast"

    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        [source] = inputs
        values = as_numbers(source.bits, source.dtype)
        if not is_floating(out.dtype):
            narrowed = as_numbers(out.bits, out.dtype)
            narrowed[...] = values
            if (lost := values[narrowed != values]).size:
                to = out.dtype.name.lower()
                raise StratckptError(f"{out.name}: its value {lost[0]} does not fit in {to}")
            return
        rounding, scratch = Rounding(out.name, out.dtype), Scratch(np.float32)
        for at in chunks_of(values.shape):
            is_wide = values.itemsize >= 4
            with arithmetic(out.name):
                chunk = values[at] if is_wide else scratch.widened(source.bits[at], source.dtype)
            rounding.into(out.bits[at], chunk)


@dataclass(frozen=True)
class Constant(Operation):
    """One value in every element. It has no inputs."""

    code = "constant"
    value: float

    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        out.bits.view(number_type(out.dtype))[...] = self.value


@dataclass(frozen=True)
class WeightedSum(Operation):
    """Each input times its coefficient, added up in order, and divided by `divisor`.

    Dividing last keeps a plain mean exact where its inputs are equal, as frozen weights are.
    """

    code = "weighted sum"
    rounds_once = True
    coefficients: tuple[float, ...]
    divisor: float = 1.0

    @classmethod
    def mean(cls, coefficients: Sequence[float]) -> "WeightedSum":
        largest = max(map(abs, coefficients))
        shares = tuple(coefficient / largest for coefficient in coefficients)
        return cls(shares, fsum(shares))

    def working_bytes(self, inputs: Sequence[Tensor]) -> int:
        return sum(one.dtype.size for one in inputs)

    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        number = precision_for(out.dtype)
        totals, terms, rounding = Scratch(number), Scratch(number), Rounding(out.name, out.dtype)
        with arithmetic(out.name):
            for at in chunks_of(out.bits.shape):
                total = None
                for one, coefficient in zip(inputs, self.coefficients, strict=True):
                    term = (totals if total is None else terms).widened(one.bits[at], one.dtype)
                    if coefficient != 1:
                        term *= coefficient
                    total = term if total is None else np.add(total, term, out=total)
                assert total is not None
                if self.divisor != 1:
                    total /= self.divisor
                if not rounding.into(out.bits[at], total) and len(inputs) > 1:
                    terms_here = (as_numbers(one.bits[at], one.dtype) for one in inputs)
                    _refuse_spreading(total, terms_here, out.name)


def _refuse_spreading(total: Array, terms: Iterable[Array], name: str) -> None:
    """One save's NaN would spoil the mean of all. An infinity that all have, a mask's, stays."""
    places = ~np.isfinite(total)
    if any((term[places].astype(total.dtype) != total[places]).any() for term in terms):
        raise StratckptError(
            f"{name} has a NaN or an infinity in one of the saves to average",
            hint="find the last good save with show --steps --stats, and give it as --step",
        )
