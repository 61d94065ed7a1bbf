"""LAY and MAN: one parameter's entry. The caller fills in each problem's place."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from math import prod

from stratckpt.core.layout import UNCUT, Layout
from stratckpt.core.limits import MAX_DIMS
from stratckpt.core.mesh import LayoutError, Mesh
from stratckpt.findings import Fault, Problem
from stratckpt.strategy.spec import ALL_REPLICAS, LayoutSpec, replica_step
from stratckpt.validation.registry import WARNING, Checks, fault_rule

LAYOUT = Checks[LayoutSpec]()


@LAYOUT.rule("LAY001")
def mesh_size(spec: LayoutSpec) -> Iterator[Problem]:
    """A mesh has an axis of size 0, or is past the limits.

    An empty dev_matrix is valid: up to MindSpore 2.5 it meant one device.
    """
    try:
        Mesh(spec.dev_matrix)
    except LayoutError as error:
        hint = "dev_matrix should multiply to the devices of one stage"
        yield _problem(error.message, spec.dev_matrix[:MAX_DIMS], "sizes of at least 1", hint)


@LAYOUT.rule("LAY002")
def axis_reused(spec: LayoutSpec) -> Iterator[Problem]:
    """A mesh axis cuts a tensor more than once.

    Both cuts then follow the same coordinate, and most blocks belong to no rank. An axis of size
    1 cuts nothing and is exempt.
    """
    for axis, count in Counter(spec.flat_map).items():
        if count > 1 and spec.axis_size(axis) > 1:
            message = f"tensor_map has {count} uses of axis {axis}; expected at most 1"
            yield _problem(message, count, 1, "keep one use and set the others to -1")


@LAYOUT.rule("LAY003")
def axis_out_of_range(spec: LayoutSpec) -> Iterator[Problem]:
    """A tensor map names an axis that the mesh does not have.

    Axes are counted from the right of dev_matrix, from 0. An uncut dim has -1.
    """
    expected = f"-1 to {len(spec.dev_matrix) - 1}"
    for axis in dict.fromkeys(spec.flat_map):
        if not UNCUT <= axis < len(spec.dev_matrix):
            message = f"tensor_map has axis {axis}; expected {expected}"
            yield _problem(message, axis, expected, "axes count from the right of dev_matrix")


@LAYOUT.rule("LAY004")
def map_unlike_shape(spec: LayoutSpec) -> Iterator[Problem]:
    """A tensor map and its tensor's shape do not go together.

    The map needs one entry per dim, and no dim can have a negative length.
    """
    shape = spec.tensor_shape
    if spec.ndim > MAX_DIMS:
        message = f"tensor_map has {spec.ndim} entries; the limit is {MAX_DIMS}"
        yield _problem(message, spec.ndim, MAX_DIMS, "give it one entry per dim")
    elif shape is not None and len(shape) != spec.ndim:
        message = f"tensor_map has {spec.ndim} entries; tensor_shape has {len(shape)} dims"
        yield _problem(message, spec.ndim, len(shape), "give it one entry per dim, -1 if uncut")
    elif shape and min(shape) < 0:
        message = f"tensor_shape is {list(shape)}; expected no negative length"
        yield _problem(message, shape, "lengths of at least 0", "write the full shape")


@LAYOUT.rule("LAY005")
def indivisible_shape(spec: LayoutSpec) -> Iterator[Problem]:
    """A dim does not divide into its parts.

    Shards are equal in size, except in a manual split. Optimizer shards cut dim 0 again.
    """
    layout, shape = layout_of(spec), spec.shape
    if layout is None or shape is None or len(shape) != layout.ndim:
        return
    for dim, (length, parts) in enumerate(zip(shape, layout.cuts, strict=True)):
        is_manual = dim == 0 and layout.row_blocks
        lengths, parts = (is_manual, layout.optimizer_shards) if is_manual else ([length], parts)
        if odd := [length for length in lengths if length % parts]:
            message = f"dim {dim} has length {odd[0]}; expected a multiple of {parts}"
            hint = "pick degrees that divide it, or pad the tensor"
            yield _problem(message, odd[0], f"a multiple of {parts}", hint)


@LAYOUT.rule("LAY006")
def optimizer_shard_size(spec: LayoutSpec) -> Iterator[Problem]:
    """The optimizer's shards do not divide a slice's replicas.

    opt_weight_shard_size is 0 for none, -1 for one per replica, or a count. A count above the
    number of replicas is capped at that number, and should be a multiple of it.
    """
    size, layout = spec.shard_size, layout_of(replace(spec, shard_size=0))
    replicas = layout.replicas if layout else 1
    if size < ALL_REPLICAS or (size > 0 and replicas % size and size % replicas):
        expected = f"0, -1 or a divisor of {replicas}"
        message = f"opt_weight_shard_size is {size}; expected {expected}"
        yield _problem(message, size, expected, "check optimizer_weight_shard_size against dp")


@LAYOUT.rule("LAY007")
def optimizer_shard_step(spec: LayoutSpec) -> Iterator[Problem]:
    """opt_weight_shard_step is not the distance between replicas.

    MindSpore's own tools cut by it, and would misplace the pieces. Where replicas are not evenly
    spaced no single number is right, and any positive one passes.
    """
    layout = layout_of(spec)
    if layout is None or layout.optimizer_shards == 1:
        return
    step, replicas = replica_step(layout), layout.mesh.group(0, layout.replica_axes)
    is_even = len({b - a for a, b in pairwise(replicas)}) == 1
    if spec.shard_step != step and (is_even or spec.shard_step < 1):
        message = f"opt_weight_shard_step is {spec.shard_step}; expected {step}"
        yield _problem(message, spec.shard_step, step, "set it to the distance between replicas")


@LAYOUT.rule("MAN001")
def manual_count(spec: LayoutSpec) -> Iterator[Problem]:
    """A manual split does not have one size and one offset per part of dim 0.

    Without offsets, param_split_shape may instead be the full shape, as MindFormers' inference
    writes it.
    """
    if not spec.indices_offset and len(spec.split_shape) in (0, spec.ndim):
        return
    parts = prod(map(spec.axis_size, spec.tensor_map[0])) if spec.ndim else 0
    for key, values in (
        ("param_split_shape", spec.split_shape),
        ("indices_offset", spec.indices_offset),
    ):
        if len(values) != parts:
            message = f"{key} has {len(values)} entries; dim 0 has {parts} parts"
            yield _problem(message, len(values), parts, "give manual_split one entry per part")


@LAYOUT.rule("MAN002")
def manual_size(spec: LayoutSpec) -> Iterator[Problem]:
    """A manual split has a part without rows.

    Every entry of param_split_shape must be positive.
    """
    if (least := min(spec.split_shape, default=1)) < 1:
        message = f"param_split_shape has {least}; expected at least 1"
        yield _problem(message, least, "at least 1", "give every part some rows")


@LAYOUT.rule("MAN003")
def manual_offset(spec: LayoutSpec) -> Iterator[Problem]:
    """A manual split has a negative offset or field count.

    An offset is the id of a part's first row.
    """
    for key, values in (("indices_offset", spec.indices_offset), ("field", (spec.field,))):
        if (least := min(values, default=0)) < 0:
            message = f"{key} has {least}; expected at least 0"
            yield _problem(message, least, "at least 0", "ids and fields count from 0")


@LAYOUT.rule("MAN004", WARNING)
def manual_overlap(spec: LayoutSpec) -> Iterator[Problem]:
    """Two parts of a manual split answer to the same id.

    The compiler allows it, and it is right where each field numbers its ids afresh. More often
    an offset is mistyped. Gaps between parts are fine.
    """
    blocks = sorted(zip(spec.indices_offset, spec.split_shape, strict=False))
    for (offset, rows), (following, _) in pairwise(blocks):
        if following < offset + rows:
            expected = f"at least {offset + rows}"
            message = (
                f"the offset after {offset} and {rows} rows is {following}; expected {expected}"
            )
            yield _problem(message, following, expected, "check manual_split_with_offset")
            return


fault_rule(
    "MAN005",
    Fault.MANUAL_MISMATCH,
    """A rank's weights do not have the rows that the manual split gives it.

    The strategy and the weights are from different settings of manual_split.
    """,
)


def layout_of(spec: LayoutSpec) -> Layout | None:
    """An entry's layout. None if it describes none, which one of these rules reports."""
    try:
        return spec.layout
    except LayoutError:
        return None


def _problem(message: str, actual: object, expected: object, hint: str) -> Problem:
    return Problem(message, "", "", actual, expected, hint)
