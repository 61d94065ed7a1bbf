"""A tensor that is a function of others, such as a cast, a merged adapter or an average.

Like a view it is only data, so it can be planned, hashed and sent to a cluster. Its operation says
which boxes of the inputs a box needs. `checkpoint.reader` reads those, and the operation fills the
box from them. The operations are in `checkpoint.operations`, and `views.building` applies them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import EllipsisType
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box
from stratckpt.weights.dtypes import DType

if TYPE_CHECKING:
    from stratckpt.weights.numbers import Array


class Operand(NamedTuple):
    """A box of a tensor, in memory."""

    name: str
    dtype: DType
    box: Box
    bits: "Array"
    """Bit patterns, as unsigned integers."""


@dataclass(frozen=True)
class Operation(ABC):
    """A function of tensors. Each element of its result is the same whatever box it is made in."""

    code: ClassVar[str]
    """Its name in a recipe. It must change whenever the operation would give other bytes."""
    rounds_once: ClassVar[bool] = False
    """Whether it rounds only as its last step, so that it can as well round to another type."""

    def needs(self, box: Box, inputs: Sequence[Tensor]) -> Sequence[Box]:
        """The box of each input that a box of the result is made from."""
        return [box] * len(inputs)

    def working_bytes(self, inputs: Sequence[Tensor]) -> int:
        """The bytes of its inputs that are in memory for each element of the result."""
        return inputs[0].dtype.size

    def bands(self, tensor: "Computed", box: Box, nbytes: int) -> Iterator[Box]:
        """Consecutive runs that cover a box of the result, each made from about `nbytes`."""
        first = tensor.inputs[0]
        if first.shape != tensor.shape:
            return box.bands(nbytes // tensor.widest_element)
        return first.bands(box, nbytes * first.widest_element // tensor.widest_element)

    def shared_read(self, inputs: Sequence[Tensor]) -> Hashable:
        """See `Tensor.shared_read`."""
        return None

    @abstractmethod
    def apply(self, out: Operand, inputs: Sequence[Operand]) -> None:
        """Fill `out.bits`, which need not be contiguous. The inputs must not be changed."""


@dataclass(frozen=True, eq=False)
class Computed(Tensor):
    """A tensor that an operation makes from others, of which the first is the large one.

    Equal ones compare equal, so a box is computed once.
    """

    inputs: tuple[Tensor, ...] = ()
    operation: Operation = field(kw_only=True)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Computed) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def _key(self) -> object:
        return self.name, self.dtype, self.shape, self.operation, self.inputs

    @cached_property
    def stored(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(stored for one in self.inputs for stored in one.stored))

    @property
    def transposes(self) -> bool:
        return bool(self.inputs) and self.inputs[0].transposes

    @cached_property
    def widest_element(self) -> int:
        return max([self.dtype.size, *(first.widest_element for first in self.inputs[:1])])

    @property
    def shared_read(self) -> Hashable:
        return self.operation.shared_read(self.inputs)

    @property
    def laid_like(self) -> Tensor:
        is_alike = self.inputs and self.inputs[0].shape == self.shape
        return self.inputs[0].laid_like if is_alike else self

    def bands(self, box: Box, nbytes: int) -> Iterator[Box]:
        if not self.inputs:
            return super().bands(box, nbytes)
        return self.operation.bands(self, box, nbytes)

    def origins(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        for one, needed in zip(self.inputs, self.operation.needs(box, self.inputs), strict=True):
            yield from one.origins(needed)

    def compute(
        self, box: Box, out: "Array", nbytes: int, read: Callable[[Tensor, Box, int], "Array"]
    ) -> None:
        """Fill `out` with a box. `read` gives a box of an input, which has this number.

        With several large inputs the box is taken in parts, so that together they need no more
        than `nbytes`, or than one of them would.
        """
        if not box.size:
            return
        limit = box.size
        if self.inputs:
            room = max(nbytes, box.size * self.inputs[0].dtype.size)
            limit = max(1, room // self.operation.working_bytes(self.inputs))
        for part in box.bands(limit):
            needs = zip(self.inputs, self.operation.needs(part, self.inputs), strict=True)
            operands = [
                Operand(one.name, one.dtype, needed, read(one, needed, number))
                for number, (one, needed) in enumerate(needs)
            ]
            index: tuple[slice | EllipsisType, ...] = *part.slices_in(box), ...
            place = out[index]  # With the ellipsis, even a scalar is a view.
            self.operation.apply(Operand(self.name, self.dtype, part, place), operands)
