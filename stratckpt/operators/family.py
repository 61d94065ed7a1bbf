"""What operator families have in common, and the registry that finds them by name."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from math import prod
from pkgutil import iter_modules
from typing import ClassVar

from stratckpt.core.box import Shape
from stratckpt.core.cuts import OperatorCuts
from stratckpt.core.layout import UNCUT, Layout
from stratckpt.core.mesh import Mesh
from stratckpt.operators.call import Call, spelled
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.graph import GraphBuilder, Value
from stratckpt.operators.names import Naming
from stratckpt.operators.sharding import Collective, Operand, OperatorSharding, check_divisible
from stratckpt.text import counted

REPEATS_LAST = "repeated_num_in_dev_matrix_right_"
"""An attribute of any primitive. False moves repeated calculation to the slowest axis."""

Names = Sequence[str]
TensorMap = Sequence[int | tuple[int, ...]]

_REGISTERED: dict[str, type["OperatorFamily"]] = {}


@cache
def families() -> Mapping[str, type["OperatorFamily"]]:
    """The operator families, by operator name.

    Their modules load on the first call, which many commands never make.
    """
    package = import_module("stratckpt.operators.families")
    for module in iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}")
    return _REGISTERED


@dataclass(frozen=True)
class Arrangement:
    """An operator's mesh and tensor maps, before repeated calculation."""

    matrix: Sequence[int]
    inputs: Sequence[TensorMap]
    outputs: Sequence[TensorMap]
    forward: Sequence[Collective] = ()
    output_matrix: Sequence[int] | None = None
    repeats_first: bool | None = None
    """Whether repeated calculation is the slowest axis. None leaves that to `REPEATS_LAST`."""

    @property
    def out_strategy(self) -> OperatorCuts:
        sizes = self.output_matrix or self.matrix
        return tuple(Layout.of(sizes, tensor_map).cuts for tensor_map in self.outputs)


class OperatorFamily(ABC):
    """Operators that shard alike. Defining a subclass with `ops` registers it.

    A family reads its attributes in `__init__`, and raises `CaseError` if they or the shapes are
    wrong. It checks the strategy in `arrangement`, and raises `Refused`.
    """

    ops: ClassVar[Names] = ()
    inputs: ClassVar[Names] = ("x",)
    outputs: ClassVar[Names] = ("y",)
    constants: ClassVar[Names] = ()
    """The names of the arguments after the tensors. They arrive among the attributes."""
    attributes: ClassVar[Names | None] = ()
    """The names of its other attributes. None accepts any, where none affects the layouts."""
    takes_out_strategy: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        _REGISTERED.update(dict.fromkeys(vars(cls).get("ops", ()), cls))

    def __init__(self, call: Call) -> None:
        if len(call.shapes) != len(self.inputs):
            raise CaseError(
                f"{call.op} takes {counted(len(self.inputs), 'tensor')} "
                f"({', '.join(self.inputs)}); the case has {counted(len(call.shapes), 'shape')}"
            )
        self.call = call
        self.shapes = call.shapes
        self.strategy = call.strategy
        self.attrs = call.attrs
        self.devices = call.cluster.stage_devices

    @abstractmethod
    def arrangement(self) -> Arrangement:
        """The mesh and tensor maps. The strategy has one cut per dim, and each divides its dim."""

    def output_shapes(self) -> Sequence[Shape]:
        return [self.shapes[0]] * len(self.outputs)

    @classmethod
    def variants(cls, call: Call) -> Iterator[Call]:
        """One call for each set of layouts that this strategy can give, the most usual first.

        A strategy file has no shapes or attributes, so `call` has placeholders: no attributes, and
        one length for all dims, which every cut divides.
        """
        yield call

    def shard(self) -> OperatorSharding:
        self._check_strategy()
        arrangement = self.arrangement()
        matrix = arrangement.matrix
        repeats, remainder = divmod(self.devices, prod(matrix))
        if remainder:
            raise Refused(
                "device-count",
                f"device matrix {list(matrix)} takes {prod(matrix)} devices, "
                f"which does not divide the stage's {self.devices}",
            )
        first = arrangement.repeats_first
        if first is None:
            first = not self.attrs.get(REPEATS_LAST, True)
        repeat = _Repetition(repeats, first)
        mesh = repeat.mesh(matrix)
        inputs = [repeat.layout(mesh, tensor_map) for tensor_map in arrangement.inputs]
        inputs[0] = replace(inputs[0], row_blocks=self.row_blocks())
        output_mesh = repeat.mesh(arrangement.output_matrix or matrix)
        outputs = [repeat.layout(output_mesh, tensor_map) for tensor_map in arrangement.outputs]
        forward = [replace(step, axes=repeat.axes(step.axes)) for step in arrangement.forward]
        return OperatorSharding(
            self.call,
            mesh,
            repeats,
            tuple(map(Operand, self.inputs, self.shapes, inputs)),
            tuple(map(Operand, self.outputs, self.output_shapes(), outputs)),
            tuple(step for step in forward if prod(map(mesh.size, step.axes)) > 1),
        )

    def build(
        self, graph: GraphBuilder, sharding: OperatorSharding, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        """What one rank runs on its slices. By default: the operator, then its collective."""
        shapes = [partial_shape(sharding)] if sharding.forward else sharding.output_slices
        name = self.local_name(graph.naming, sharding)
        local = graph.add(self.call.op, inputs, shapes, name, **self.attrs)
        if len(shapes) > 1:
            return [graph.item(local, index) for index in range(len(shapes))]
        return [add_forward(graph, sharding, local, graph.naming.forward(0))]

    def local_name(self, naming: Naming, sharding: OperatorSharding) -> str:
        return naming.instance

    def dim(self, axis: int, ndim: int) -> int:
        """An axis attribute as a dim. Negative ones count from the end."""
        if not -ndim <= axis < ndim:
            raise CaseError(f"axis {axis} is outside a tensor of {counted(ndim, 'dim')}")
        return axis % ndim

    def dims(self, axes: int | Sequence[int], ndim: int) -> list[int]:
        dims = [self.dim(axis, ndim) for axis in ([axes] if isinstance(axes, int) else axes)]
        if len(set(dims)) < len(dims):
            raise CaseError(f"axes {axes} name a dim twice")
        return dims

    def require_ndim(self, index: int, allowed: bool, expected: str) -> None:
        if not allowed:
            found = counted(len(self.shapes[index]), "dim")
            raise Refused("input-dims", f"{self.inputs[index]} has {found}; expected {expected}")

    def _check_strategy(self) -> None:
        check_arity(self.call.op, self.strategy, self.inputs)
        for name, shape, cuts in zip(self.inputs, self.shapes, self.strategy, strict=True):
            if len(cuts) != len(shape):
                raise Refused(
                    "strategy-shape",
                    f"{name} has {counted(len(shape), 'dim')}, but its strategy is {list(cuts)}",
                )
            check_divisible(name, shape, cuts)
        if self.call.out_strategy is not None and not self.takes_out_strategy:
            raise Refused("out-strategy", f"{self.call.op} takes no output strategy")

    def row_blocks(self) -> tuple[int, ...]:
        """The first input's manual split. The cut must still divide its total."""
        return ()


@dataclass(frozen=True)
class _Repetition:
    """The extra mesh axis along which ranks repeat each other's work."""

    count: int
    first: bool

    def mesh(self, matrix: Sequence[int]) -> Mesh:
        extra = (self.count,) if self.count > 1 or not matrix else ()
        return Mesh((*extra, *matrix) if self.first else (*matrix, *extra))

    def axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        shift = self.count > 1 and not self.first
        return tuple(axis + shift for axis in axes if axis != UNCUT)

    def layout(self, mesh: Mesh, tensor_map: TensorMap) -> Layout:
        nested = ((entry,) if isinstance(entry, int) else entry for entry in tensor_map)
        return Layout(mesh, tuple(map(self.axes, nested)))


def axes_in_order(count: int) -> list[int]:
    """The tensor map in which the first mesh axis cuts the first dim, and so on.

    >>> axes_in_order(3)
    [2, 1, 0]
    """
    return list(range(count - 1, -1, -1))


def check_arity(op: str, strategy: OperatorCuts, inputs: Sequence[str]) -> None:
    if len(strategy) != len(inputs):
        raise Refused(
            "strategy-shape",
            f"{op} needs one list of cuts per input ({', '.join(inputs)}); "
            f"the strategy is {spelled(strategy)}",
        )


def partial_shape(sharding: OperatorSharding) -> Shape:
    """The shape of a rank's result before the forward collective."""
    [shape] = sharding.output_slices
    for step in sharding.forward:
        if step.op == "ReduceScatter":
            return (shape[0] * len(sharding.group(step)), *shape[1:])
    return shape


def add_forward(
    graph: GraphBuilder, sharding: OperatorSharding, partial: Value, name: str
) -> Value:
    """Combine the ranks' partial results, if there are several."""
    if not sharding.forward:
        return partial
    [step] = sharding.forward
    return graph.collective(step.op, partial, sharding.group(step), name, reduce=step.reduce or "")
