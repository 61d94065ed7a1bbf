"""Padding or trimming the vocabulary."""

import re
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError, warn
from stratckpt.models import Model
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import some
from stratckpt.views.building import resized
from stratckpt.views.edits import parameter_names

_BY_NAME = re.compile(r"embed|(^|\.)(wte|(lm_)?head|output_layer)\.")
_NOT_TOKENS = re.compile(r"pos(ition)?_?emb|type_emb|top_query|patch_emb|norm")


def with_vocabulary(source: Checkpoint, rows: int) -> Checkpoint:
    """The embedding, the head and their optimizer state, with rows of zeros or fewer rows."""
    tables = _tables(source)
    tensors = dict(source.tensors)
    before = tables[0].shape[0]
    changed = {table.name for table in tables}
    for name, tensor in source.tensors.items():
        if source.parameter_of(name) in changed and tensor.shape[:1] == (before,) != (rows,):
            tensors[name] = resized(tensor, rows)
    if lost := [table.name for table in tables if _has_values_from(table, rows, source)]:
        warn(f"trimming to {rows} rows drops rows that are not zero, from {some(lost)}")

    def resized_spec(name: str, spec: LayoutSpec) -> LayoutSpec:
        if source.parameter_of(name) not in changed:
            return spec
        if spec.is_manual:
            raise StratckptError(f"{name}: --vocab cannot resize a manual split")
        tensor = tensors.get(name) or tensors[source.parameter_of(name)]
        spec = spec.regrouped(len(tensor.shape))
        return replace(spec, tensor_shape=tensor.shape, split_shape=())

    strategy = source.strategy and source.strategy.with_specs(resized_spec)
    return replace(source, tensors=tensors, strategy=strategy)


def _tables(source: Checkpoint) -> list[Tensor]:
    """The parameters that have a row for each token."""
    names = parameter_names(source)
    model = Model.from_names(names)
    found = [n for n in names if model and (w := model.weight(n)) and w.is_vocabulary]
    found = found or [n for n in names if _BY_NAME.search(n) and not _NOT_TOKENS.search(n)]
    if unseen := [name for name in found if name not in source.tensors]:
        raise StratckptError(
            f"--vocab needs {unseen[0]}, which no file here has", where=source.path
        )
    tables = [t for t in map(source.tensors.__getitem__, found) if len(t.shape) in (1, 2)]
    if not tables:
        raise StratckptError("--vocab finds no embedding and no head", where=source.path)
    if len({table.shape[0] for table in tables}) > 1:
        listing = some([f"{table.name} has {table.shape[0]}" for table in tables], 4)
        raise StratckptError(
            f"--vocab cannot tell which rows are the vocabulary: {listing}", where=source.path
        )
    return tables


def _has_values_from(table: Tensor, row: int, source: Checkpoint) -> bool:
    def has_values(reader: Reader, band: Box) -> bool | None:
        try:
            bits = reader.read(table, band)
        except LookupError:
            return None  # Another machine has these rows.
        return bool((bits << 1 if table.dtype.code[0] in "BF" else bits).any()) or None  # -0 is 0.

    if row >= table.shape[0]:
        return False
    workers = Workers().near(source.path)
    dropped = Box.whole(table.shape).with_rows(row, table.shape[0])
    return bool(workers.run(has_values, workers.bands(table, dropped)))
