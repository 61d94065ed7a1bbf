"""A tensor that has no layout, but is shaped like a shard of the same tensor in another layer."""

from dataclasses import dataclass
from functools import cached_property

from stratckpt.checkpoint.checks.samples import is_constant
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.core import names
from stratckpt.core.box import Shape
from stratckpt.findings import Fault, Problem

NO_LAYOUT_HINT = (
    "frozen parameters get a layout only with only_trainable_params=False; save the strategy again "
    "with that"
)


@dataclass(frozen=True)
class UnlistedSlices:
    checkpoint: Checkpoint

    def problem(self, reader: Reader, tensor: Tensor) -> Problem | None:
        """The problem of a tensor whose equal copies may be slices.

        Only a constant one's can be.
        """
        if not (sibling := self.cut_sibling(tensor)):
            return None
        copies = tensor.placements[0].copies[0]
        if len(copies) > 1 and not is_constant(reader, tensor, copies[0], every_byte=True):
            return None
        return Problem(
            f"has no layout, yet has the shape of a slice of {sibling}",
            copies[0].file.path,
            tensor.name,
            hint=NO_LAYOUT_HINT,
            fault=Fault.UNLISTED_SLICE,
        )

    def cut_sibling(self, tensor: Tensor) -> str | None:
        """The same tensor of another layer, if that is cut into shards of this one's shape."""
        if tensor.has_layout:
            return None
        return self._shard_shapes.get((names.pattern_of(tensor.name), tensor.shape))

    @cached_property
    def _shard_shapes(self) -> dict[tuple[str, Shape], str]:
        return {
            (names.pattern_of(name), tensor.placements[0].layout.box(tensor.shape, 0).shape): name
            for name, tensor in self.checkpoint.tensors.items()
            if tensor.has_layout and tensor.placements[0].layout.shards > 1
        }
