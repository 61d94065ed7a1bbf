"""Which tensors are fused, as the user states it: no file records the order of their rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.errors import StratckptError, warn
from stratckpt.text import some
from stratckpt.views.building import joined, split

_LOOKS_FUSED = re.compile(
    r"(^|[._])(qkv|query_key_value|gate_hidden|gate_up|linear_fc1|dense_h_to_4h)($|[._])"
)
_RATIO = re.compile(r"[1-9][0-9]{0,8}(:[1-9][0-9]{0,8})+")
WHICH_MODELS = (
    "Rows are grouped per model-parallel rank, and need --fused 'GLOB=RATIO' (heads:kv_heads:"
    "kv_heads, or 1:1 for gate and up), in: Llama's w_qkv and w_gate_hidden in MindFormers 1.2 and "
    "1.3; linear_qkv with use_contiguous_weight_layout_attention; linear_fc1 without "
    "use_interleaved_weight_layout_mlp; GLM with enable_high_performance. Rows stay put, and need "
    "--fused-fixed 'GLOB', in: Llama from 1.6 on; MCore by default; GLM otherwise"
)


@dataclass
class Fusion:
    source: Checkpoint
    ratios: dict[str, tuple[int, ...]]
    """By glob."""
    fixed: Sequence[str]
    undeclared: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Tensors that look fused and change their number of groups, with the two numbers."""

    @classmethod
    def parse(cls, source: Checkpoint, fused: Sequence[str], fixed: Sequence[str]) -> "Fusion":
        ratios = {}
        for option in fused:
            glob, _, ratio = option.rpartition("=")
            if not glob or not _RATIO.fullmatch(ratio):
                raise StratckptError(
                    f"--fused {option!r} is not GLOB=RATIO", hint="as in '*.w_qkv.weight=4:1:1'"
                )
            ratios[glob] = tuple(map(int, ratio.split(":")))
        for glob in ratios:
            names.require_match(glob, source.names, "--fused")
        return cls(source, ratios, fixed)

    def regrouped(self, tensor: Tensor, layout: Layout) -> Tensor:
        """`tensor` with its rows in the order that the ranks of `layout` expect."""
        groups = layout.mesh_cuts[0] if layout.ndim else 1
        looks_fused = _LOOKS_FUSED.search(tensor.name)
        if not tensor.shape or not (self.ratios or looks_fused):
            return tensor
        # A bias and the optimizer's state follow their weight.
        own = self.source.parameter_of(tensor.name)
        aliases = {tensor.name, own, re.sub(r"bias$", "weight", own)}
        ratios = {
            r for glob, r in self.ratios.items() if any(names.matches(a, [glob]) for a in aliases)
        }
        is_fixed = any(names.matches(alias, self.fixed) for alias in aliases)
        if len(ratios) + is_fixed > 1:
            raise StratckptError(f"{tensor.name}: --fused options disagree about it")
        before = model_layout(self.source, tensor).mesh_cuts[0]
        if ratios and self.source.row_cuts_are_ambiguous:
            raise StratckptError(
                f"{tensor.name}: nothing shows whether the model or the optimizer cut its rows",
                where=self.source.path,
                hint="first reshard --to the job's own strategy with --fused-fixed, then from that",
            )
        if before == groups or is_fixed:
            return tensor
        if not ratios:
            if looks_fused:
                self.undeclared[tensor.name] = before, groups
            return tensor
        return _regrouped(tensor, ratios.pop(), before, groups)

    def require_fused_order(self, *, only_warn: bool = False) -> None:
        """Raise if the user has not said how the tensors that look fused are ordered."""
        if not self.undeclared:
            return
        own = map(self.source.parameter_of, self.undeclared)
        before, after = next(iter(self.undeclared.values()))
        doubt = (
            f"the model-parallel degree changes from {before} to {after}, and "
            f"{some(sorted(set(map(names.pattern_of, own))))} may be fused"
        )
        if not only_warn:
            raise StratckptError(doubt, where=self.source.path, hint=WHICH_MODELS)
        warn(
            f"{doubt}. They keep their order here; `stratckpt reshard` can reorder. {WHICH_MODELS}"
        )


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


def _regrouped(tensor: Tensor, ratio: tuple[int, ...], before: int, after: int) -> Tensor:
    rows, total = tensor.shape[0], sum(ratio)
    if any(rows * part % (total * groups) for part in ratio for groups in (before, after)):
        raise StratckptError(
            f"{tensor.name}: its {rows} rows do not divide as {':'.join(map(str, ratio))} over "
            f"both {before} and {after} model-parallel ranks",
            hint="the ratio is heads:kv_heads:kv_heads, or 1:1 for gate and up",
        )
    lengths = {f"{tensor.name}[{n}]": rows * part // total for n, part in enumerate(ratio)}
    return joined(tensor.name, split(tensor, lengths, groups=before), groups=after)
