"""The order of fused rows, which no weight file records.

A fused weight deals its segments (q, k, v, or gate and up) into groups. Either the number of groups
is fixed, and any cut of the weight is right; or it is the model-parallel degree, and rows move when
that changes. The evidence is, in order: --fused and --fused-fixed, the source's record, and a job
or a form that only releases with the present defaults can have.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError, warn
from stratckpt.models import ROW_ORDER_OPTIONS, Model, Weight
from stratckpt.options import Reading
from stratckpt.text import some
from stratckpt.views.building import joined, split

Ratio = tuple[int, ...]
"""The segments' relative lengths, for rows that are grouped per rank. Empty for a fixed order."""

_FIXED: Ratio = ()
_LOOKS_FUSED = re.compile(
    r"(^|[._])(qkv|query_key_value|gate_hidden|gate_up|linear_fc1|dense_h_to_4h)($|[._])"
)
_RATIO = re.compile(r"[1-9][0-9]{0,8}(:[1-9][0-9]{0,8})+")
WHICH_MODELS = (
    "Rows are grouped per model-parallel rank, and need --fused 'GLOB=RATIO' (heads:kv_heads:"
    "kv_heads, or 1:1 for gate and up), in: Llama's w_qkv and w_gate_hidden in MindFormers 1.2 and "
    "1.3; MCore in 1.6; linear_qkv with use_contiguous_weight_layout_attention; linear_fc1 without "
    "use_interleaved_weight_layout_mlp; GLM with enable_high_performance. Rows stay put, and need "
    "--fused-fixed 'GLOB', in: Llama from 1.6 on; MCore from 1.7 on, by default; GLM otherwise"
)


@dataclass
class Fusion:
    source: Checkpoint
    """As it was saved, with its own names."""
    reading: Reading
    saved: Model | None = None
    """The model of the job that saved it."""
    wanted: Model | None = None
    """The model of the job that is to load the output."""
    has_present_defaults: bool = False
    """Whether the form or the job rules out MindFormers 1.6 and before."""
    is_import: bool = False
    """Whether the tensors come in the default order, and the options describe the output."""
    source_names: Mapping[str, str] = field(default_factory=dict)
    """For renamed tensors, their names in `source`."""
    recorded: dict[str, str] = field(default_factory=dict)
    """The orders of the output that are known, by name pattern, for its record."""
    _doubts: dict[str, str] = field(default_factory=dict)
    _assumed: set[str] = field(default_factory=set)
    _warned: set[str] = field(default_factory=set)

    def regrouped(self, tensor: Tensor, layout: Layout) -> Tensor:
        """`tensor` with its rows in the order that the ranks of `layout` expect."""
        name = self.source_names.get(tensor.name, tensor.name)
        weight = self._weight(name)
        is_fused = weight.groups is not None if weight else _LOOKS_FUSED.search(name)
        if not tensor.shape or not (is_fused or self._stated(name) is not None):
            return tensor
        old_cuts = self._model_cuts(name, tensor)
        old, new = self._old_order(name, weight), self._new_order(name, weight)
        if old is None:
            if old_cuts != layout.mesh_cuts or new:
                self._doubts[name] = _change(old_cuts, layout.mesh_cuts)
            return tensor
        new = old if new is None else new
        self.recorded[names.pattern_of(tensor.name)] = ":".join(map(str, new))
        if old_cuts != layout.mesh_cuts and self._rests_on_the_form(name):
            self._assumed.add(name)
        if not (ratio := old or new):
            return tensor
        dim = _fused_dim(tensor, old_cuts, layout.mesh_cuts)
        before = old_cuts[dim] if old else self._default_groups(tensor, weight)
        after = layout.mesh_cuts[dim] if new else self._default_groups(tensor, weight)
        self._note_cut_heads(name, ratio, old_cuts[dim], layout.mesh_cuts[dim])
        return tensor if before == after else _regrouped(tensor, ratio, dim, before, after)

    def groups_now(self, tensor: Tensor, default: int) -> int:
        """How many groups a fused tensor has, for taking it apart."""
        name = self.source_names.get(tensor.name, tensor.name)
        order, cuts = self._old_order(name, self._weight(name)), self._model_cuts(name, tensor)[0]
        if order is None and cuts != default:
            self._doubts[name] = "fused weights are being taken apart"
        if self._rests_on_the_form(name):
            self._assumed.add(name)
        return cuts if order else default

    def require_matches(self) -> None:
        for glob in self._ratios:
            names.require_match(glob, self.source.names, "--fused")

    def require_fused_order(self, *, only_warn: bool = False) -> None:
        """Raise if rows may have had to move, and nothing said whether."""
        self.require_matches()
        if self._assumed:
            warn(
                f"taking {self._patterns(self._assumed)} to be in MindFormers' default row order; "
                "if the job set a use_*_weight_layout_* key, give it with --config"
            )
        if not self._doubts:
            return
        cause = next(iter(self._doubts.values()))
        doubt = f"{cause}, and {self._patterns(self._doubts)} may be fused in either order"
        if not only_warn:
            raise StratckptError(doubt, where=self.source.path, hint=WHICH_MODELS)
        warn(
            f"{doubt}. They keep their order here; `stratckpt reshard` can reorder. {WHICH_MODELS}"
        )

    def require_any_cut_to_fit(self, *, only_warn: bool) -> None:
        """For whole tensors that a job's loader cuts without moving any rows."""
        if not (per_rank := sorted(pattern for pattern, order in self.recorded.items() if order)):
            return
        doubt = (
            f"the job groups the rows of {some(per_rank, 2)} per model-parallel rank, which its "
            "loader cannot do from whole tensors"
        )
        hint = "write shards, with --as safetensors or --as checkpoint2"
        if not only_warn:
            raise StratckptError(doubt, hint=hint)
        warn(f"{doubt}, so the output is right only for mp 1; for more, {hint}")

    def _old_order(self, name: str, weight: Weight | None) -> Ratio | None:
        """None where it is not known."""
        if self.is_import or name not in self.source.names:  # A view has just joined it.
            return _FIXED
        if (stated := self._stated(name)) is not None:
            if stated and self.is_pynative:
                raise StratckptError(
                    f"{name}: the pynative trainer never groups rows per rank", hint="drop --fused"
                )
            if stated and self.source.row_cuts_are_ambiguous:
                raise StratckptError(
                    f"{name}: nothing shows whether the model or the optimizer cut its rows",
                    where=self.source.path,
                    hint="first reshard --to the job's own strategy with --fused-fixed, then from "
                    "that",
                )
            return stated
        if (record := self._record) is not None:
            text = record.get(names.pattern_of(name))
            if text == "" or _RATIO.fullmatch(str(text)):
                return tuple(map(int, filter(None, str(text).split(":"))))
        model = self.saved or self._named
        if not (weight and model) or model.family.is_legacy:
            return None
        is_recent = self.has_present_defaults or _states_order(model)
        return _order_in(model, weight) if is_recent or self.is_pynative else None

    def _new_order(self, name: str, weight: Weight | None) -> Ratio | None:
        """None where it stays as it is."""
        stated = self._stated(name)
        if self.wanted and self.wanted.trainer == "pynative":
            return _FIXED
        if stated is not None or not (weight and self.wanted):
            return stated
        order = _order_in(self.wanted, weight)
        if order or _states_order(self.wanted) or (self.saved and _order_in(self.saved, weight)):
            return order
        # A job that states nothing may be an older release's, whose rows stay grouped per rank.
        if weight.grouped_per_rank_when and not self.saved and self._old_order(name, weight):
            raise StratckptError(
                f"{self._patterns([name])} has its rows grouped per rank, and the new job does not "
                "say which order it expects",
                where=self.source.path,
                hint=f"state {' and '.join(ROW_ORDER_OPTIONS)} in it; for MindFormers 1.6, "
                "give --fused",
            )
        return None

    def _stated(self, name: str) -> Ratio | None:
        """By the options. A bias and the optimizer's state follow their weight."""
        if not (self._ratios or self.reading.fused_fixed):
            return None
        own = self.source.parameter_of(name)
        aliases = {name, own, re.sub(r"bias$", "weight", own)}
        options = [*self._ratios.items(), *((glob, _FIXED) for glob in self.reading.fused_fixed)]
        orders = {
            order
            for glob, order in options
            if any(names.matches(alias, [glob]) for alias in aliases)
        }
        if len(orders) > 1:
            raise StratckptError(f"{name}: --fused options disagree about it")
        return next(iter(orders), None)

    def _rests_on_the_form(self, name: str) -> bool:
        is_told = self.saved or self.is_import or self._record or self._stated(name) is not None
        is_stored = name in self.source.names and not self.is_pynative
        return is_stored and self.has_present_defaults and not is_told

    def _weight(self, name: str) -> Weight | None:
        return self._named.weight(self.source.parameter_of(name)) if self._named else None

    def _model_cuts(self, name: str, tensor: Tensor) -> tuple[int, ...]:
        if self.is_import or name not in self.source.tensors:
            return (1,) * len(tensor.shape)
        return model_layout(self.source, self.source.tensors[name]).mesh_cuts

    def _default_groups(self, tensor: Tensor, weight: Weight | None) -> int:
        model = self.wanted or self.saved
        if not (model and weight and weight.groups):
            raise StratckptError(f"{tensor.name}: its default row order is not known")
        return model.sizes[weight.groups]

    def _note_cut_heads(self, name: str, ratio: Ratio, before: int, after: int) -> None:
        """A ratio that the source's degree does not divide is in lowest terms, and not in heads."""
        pattern = self._patterns([name]).removesuffix(".bias").removesuffix(".weight")
        cuts_a_head = len(ratio) == 3 and ratio[1] % after and not ratio[1] % before
        if cuts_a_head and pattern not in self._warned:
            warn(f"{pattern}: {after} model-parallel ranks cut through its {ratio[1]} KV heads")
            self._warned.add(pattern)

    def _patterns(self, found: Iterable[str]) -> str:
        return some(sorted({names.pattern_of(self.source.parameter_of(name)) for name in found}))

    @cached_property
    def _named(self) -> Model | None:
        return Model.from_names(self.source.names)

    @cached_property
    def is_pynative(self) -> bool:
        """Whether the pynative trainer saved the source."""
        if any(model.trainer == "pynative" for model in (self.saved, self._named) if model):
            return True
        specs = (
            (spec for _, _, spec in self.source.strategy.entries()) if self.source.strategy else ()
        )
        return any("fsdp" in spec.axis_names for spec in specs)

    @cached_property
    def _record(self) -> Mapping[str, object] | None:
        record = self.source.recorded.get("fused")
        return record if isinstance(record, dict) else None

    @cached_property
    def _ratios(self) -> dict[str, Ratio]:
        ratios = {}
        for option in self.reading.fused:
            glob, _, ratio = option.rpartition("=")
            if not glob or not _RATIO.fullmatch(ratio):
                raise StratckptError(
                    f"--fused {option!r} is not GLOB=RATIO", hint="as in '*.w_qkv.weight=4:1:1'"
                )
            ratios[glob] = tuple(map(int, ratio.split(":")))
        return ratios


def model_layout(checkpoint: Checkpoint, tensor: Tensor) -> Layout:
    """How the model cuts a tensor, whatever the optimizer or the save did."""
    listed = checkpoint.strategy.parameters if checkpoint.strategy else {}
    if specs := listed.get(tensor.name) or listed.get(checkpoint.parameter_of(tensor.name)):
        spec = next(iter(specs.values()))
        if spec.ndim == len(tensor.shape):
            return spec.layout
    return (
        tensor.placements[0].layout if tensor.placements else Layout.replicated(len(tensor.shape))
    )


def _states_order(model: Model) -> bool:
    return any(key in model.given for key in ROW_ORDER_OPTIONS)


def _order_in(model: Model, weight: Weight) -> Ratio:
    if not model.holds(weight.grouped_per_rank_when):
        return _FIXED
    sizes = model.sizes
    return (sizes.heads, sizes.kv_heads, sizes.kv_heads) if len(weight.rows) == 3 else (1, 1)


def _change(old: tuple[int, ...], new: tuple[int, ...]) -> str:
    changes = [(a, b) for a, b in zip(old, new, strict=True) if a != b]
    if not changes:
        return "the new job groups rows per model-parallel rank"
    return "the model-parallel degree changes from {} to {}".format(*changes[0])


def _fused_dim(tensor: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> int:
    """Rows that are grouped per rank lie along the dim that those ranks cut."""
    cut = [dim for dim, counts in enumerate(zip(old, new, strict=True)) if max(counts) > 1]
    if len(cut) > 1 and old != new:
        raise StratckptError(
            f"{tensor.name}: it is cut on dims {cut}, and nothing says which of them is fused",
            hint="keep its cuts, or give --fused-fixed if its rows stay in order",
        )
    return cut[0] if cut else 0


def _regrouped(tensor: Tensor, ratio: Ratio, dim: int, before: int, after: int) -> Tensor:
    rows, total = tensor.shape[dim], sum(ratio)
    if any(rows * part % (total * groups) for part in ratio for groups in (before, after)):
        raise StratckptError(
            f"{tensor.name}: its {rows} rows do not divide as {':'.join(map(str, ratio))} over "
            f"both {before} and {after} model-parallel ranks",
            hint="the ratio is heads:kv_heads:kv_heads, or 1:1 for gate and up",
        )
    lengths = {f"{tensor.name}[{n}]": rows * part // total for n, part in enumerate(ratio)}
    segments = split(tensor, lengths, dim=dim, groups=before)
    return joined(tensor.name, segments, dim=dim, groups=after)
