"""Padding or trimming the vocabulary."""

import re
from collections.abc import Collection
from dataclasses import replace

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.reader import Reader
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.models import Model
from stratckpt.risks import Risk
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import some
from stratckpt.views.building import resized
from stratckpt.views.edits import parameter_names

_BY_NAME = re.compile(
    r"embed|(^|\.)(wte|(lm_)?head|output_layer|tid2eid)(\.|$)|^(model\.)?output\."
)
_IN_LAYER = re.compile(r"\.[0-9]+\.")
_NOT_TOKENS = re.compile(r"pos(ition)?_?emb|type_emb|top_query|patch_emb|norm")


def with_vocabulary(
    source: Checkpoint,
    rows: int,
    model: Model | None = None,
    accepted: Collection[Risk] = (),
    tokens: int | None = None,
) -> Checkpoint:
    """The embedding, the head and their optimizer state, with rows of zeros or fewer rows.

    Rows beyond the tokenizer's `tokens` are padding, whatever training has left in them.
    """
    tables = _tables(source, model or Model.from_names(source.names))
    tensors = dict(source.tensors)
    before = tables[0].shape[0]
    changed = {table.name for table in tables}
    for name, tensor in source.tensors.items():
        if source.parameter_of(name) in changed and tensor.shape[:1] == (before,) != (rows,):
            tensors[name] = resized(tensor, rows)
    used = min(tokens or before, before)
    if lost := [table.name for table in tables if _has_values(table, range(rows, used), source)]:
        message = f"--vocab {rows} drops trained rows, of tokens {rows} to {used - 1}, from"
        problem = Problem(f"{message} {some(lost)}", source.path, hint=f"give --vocab {used}")
        Risk.TRAINED_ROWS.refuse(problem, accepted)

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


def _tables(source: Checkpoint, model: Model | None) -> list[Tensor]:
    """The parameters that have a row for each token."""
    names = parameter_names(source)
    found = [n for n in names if model and (w := model.weight(n)) and w.is_vocabulary]
    is_known = bool(found)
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
    if not is_known:
        _refuse_other_heads(source, tables)
    return tables


def _refuse_other_heads(source: Checkpoint, tables: list[Tensor]) -> None:
    """Raise if a matrix outside the layers has the embedding's shape, and may be a head."""
    shapes = {shape for table in tables for shape in (table.shape, table.shape[::-1])}
    others = (source.tensors.keys() & parameter_names(source)) - {table.name for table in tables}
    outside = (name for name in others if not (_IN_LAYER.search(name) or _NOT_TOKENS.search(name)))
    alike = sorted(n for n in outside if len(s := source.tensors[n].shape) == 2 and s in shapes)
    if alike:
        raise StratckptError(
            f"--vocab cannot tell whether {alike[0]}, of the embedding's shape, is a head",
            where=source.path,
            hint=f"if it is, --rename '^{re.escape(alike[0])}$=lm_head.weight'",
        )


def _has_values(table: Tensor, rows: range, source: Checkpoint) -> bool:
    def has_values(reader: Reader, band: Box) -> bool | None:
        try:
            bits = reader.read(table, band)
        except LookupError:
            return None  # Another machine has these rows.
        return bool((bits << 1 if table.dtype.code[0] in "BF" else bits).any()) or None  # -0 is 0.

    if not rows:
        return False
    workers = Workers().near(source.path)
    dropped = Box.whole(table.shape).with_rows(rows.start, rows.stop)
    return bool(workers.run(has_values, workers.bands(table, dropped)))
