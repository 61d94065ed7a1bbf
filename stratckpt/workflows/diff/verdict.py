"""What it takes for one job's weights to serve another."""

from collections.abc import Iterator, Sequence

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.mesh import LayoutError
from stratckpt.core.patterns import fold
from stratckpt.results import Verdict
from stratckpt.results.changes import Change
from stratckpt.strategy.spec import aligned, saved_layout
from stratckpt.text import counted, some


def verdict(a: Outline, b: Outline, changes: Sequence[Change]) -> tuple[Verdict, str, int | None]:
    """Whether `a`'s weights can serve `b`, the reason, and the bytes that a reshard would write."""
    known = a.strategy.parameters.keys() | b.strategy.parameters.keys()
    changed = [change for change in changes if change.subject == "parameter"]
    for obstacle in _obstacles(a, b, changed, known):
        return "incompatible", obstacle, None
    moving = {
        change.name
        for change in changed
        if change.kind not in ("added", "removed") and not names.is_accumulator(change.name)
    }
    if moving:
        return "reshard", f"other ranks hold {counted(len(moving), 'tensor')}", _bytes(a, b)
    if a.strategy.devices != b.strategy.devices:
        return "reshard", f"{b.strategy.devices} ranks need a file each", _bytes(a, b)
    return "loads", "every rank holds the same shards", None


def _obstacles(a: Outline, b: Outline, changes: Sequence[Change], known: set[str]) -> Iterator[str]:
    for kind, what in (
        ("added", "the first has no layout for"),
        ("removed", "the second has no layout for"),
        ("shape", "the two disagree on the shape of"),
    ):
        found = {c.name for c in changes if c.kind == kind}
        if found := {name for name in found if not names.is_optimizer_state(name, known)}:
            yield f"{what} {counted(len(found), 'parameter')}: {some(fold(found, known), 1)}"
    for _, name, spec in b.strategy.entries():
        own = next(iter(a.strategy.parameters.get(name, {}).values()), None)
        if own and (pair := aligned(own, spec)) and (shape := pair[0].shape) is not None:
            try:
                pair[1].layout.grid(shape)
            except LayoutError as error:
                yield f"{name}: {error.message}"


def _bytes(a: Outline, b: Outline) -> int | None:
    """The bytes of the tensors over all ranks of `b`. None unless every shape is known."""
    total = 0
    for _, name, spec in b.strategy.entries():
        if name not in a.strategy.parameters or not a.stores(name):
            continue
        if (shape := a.shapes.get(name, b.shapes.get(name))) is None:
            return None
        copies = spec.devices / saved_layout(name, spec).shards
        total += round((a if a.checkpoint else b).nbytes(name, shape) * copies)
    return total
