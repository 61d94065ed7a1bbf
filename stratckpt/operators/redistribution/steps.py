"""The steps between two tensor maps on one mesh, in the compiler's order."""

from dataclasses import dataclass

from stratckpt.core.layout import UNCUT, Layout
from stratckpt.core.mesh import Mesh


@dataclass(frozen=True)
class RedistributionStep:
    """One mesh axis stops cutting `concat_dim`, starts cutting `split_dim`, or both."""

    mesh: Mesh
    axis: int
    split_dim: int | None = None
    concat_dim: int | None = None

    @property
    def count(self) -> int:
        return self.mesh.size(self.axis)

    @property
    def op(self) -> str:
        if self.concat_dim is None:
            return "SplitByAxis"
        return "ConcatByAxis" if self.split_dim is None else "PermuteByAxis"

    @property
    def primitives(self) -> tuple[str, ...]:
        if self.concat_dim is None:
            return ("StridedSlice",)
        if self.split_dim is not None:
            return ("AlltoAll",)
        # AllGather stacks on dim 0, so any other dim needs the blocks moved.
        return ("AllGather", "Split", "Concat") if self.concat_dim else ("AllGather",)


def steps_between(source: Layout, target: Layout, *, alltoall: bool) -> list[RedistributionStep]:
    return _Walk(source, target, alltoall).run()


class _Walk:
    def __init__(self, source: Layout, target: Layout, alltoall: bool) -> None:
        self.mesh = source.mesh
        self.current, self.goal = (
            [axes[0] if axes else UNCUT for axes in layout.tensor_map]
            for layout in (source, target)
        )
        self.alltoall = alltoall
        self.steps: list[RedistributionStep] = []

    def run(self) -> list[RedistributionStep]:
        while self.current != self.goal:
            before = len(self.steps)
            while self._split_free_axes() | self._move_held_axes():
                pass
            for dim, axis in enumerate(self.current):
                if axis != UNCUT and axis not in self.goal:
                    self._take(axis, concat_dim=dim)
            if len(self.steps) == before:  # The axes wait for each other in a cycle.
                dim = next(d for d, axis in enumerate(self.current) if axis != self.goal[d])
                self._take(self.current[dim], concat_dim=dim)
        return self.steps

    def _split_free_axes(self) -> bool:
        before = len(self.steps)
        for dim, axis in enumerate(self.goal):
            if self._waits(dim) and axis not in self.current:
                self._take(axis, split_dim=dim)
        return len(self.steps) > before

    def _move_held_axes(self) -> bool:
        """Pass over the dims until no axis moves: each move may free a dim for another."""
        before = len(self.steps)
        for dim, axis in enumerate(self.goal):
            if self._waits(dim) and axis in self.current:
                holder = self.current.index(axis)
                if self.alltoall:
                    self._take(axis, split_dim=dim, concat_dim=holder)
                else:
                    self._take(axis, concat_dim=holder)
                    self._take(axis, split_dim=dim)
        if moved := len(self.steps) > before:
            self._move_held_axes()
        return moved

    def _waits(self, dim: int) -> bool:
        return self.current[dim] == UNCUT != self.goal[dim]

    def _take(self, axis: int, split_dim: int | None = None, concat_dim: int | None = None) -> None:
        self.steps.append(RedistributionStep(self.mesh, axis, split_dim, concat_dim))
        if concat_dim is not None:
            self.current[concat_dim] = UNCUT
        if split_dim is not None:
            self.current[split_dim] = axis
