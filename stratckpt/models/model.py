"""One network: a family, its options and, where they are known, its sizes."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from stratckpt.core.box import Shape
from stratckpt.errors import StratckptError
from stratckpt.models.families import FAMILIES, family_named
from stratckpt.models.family import Family, Trainer, Weight
from stratckpt.models.sizes import Sizes, UnknownSizeError, usual_keys

NAMING_OPTIONS = ("qkv_concat", "mla_qkv_concat")
"""A job's keys that choose whether weights are fused, and so their names."""
ROW_ORDER_OPTIONS = ("use_contiguous_weight_layout_attention", "use_interleaved_weight_layout_mlp")

MTP_PREFIX = "mtp.layers"
MTP_LAYER = "transformer_layer"
_IN_LAYER = re.compile(r"([a-z]+\.layers)\.([0-9]{1,9})\.(.*)", re.DOTALL)
_BALANCING = "moe_router_load_balancing_type"
_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Parameter(NamedTuple):
    name: str
    weight: Weight
    shape: Shape
    dtype: str
    """As a YAML spells it, such as "bfloat16"."""
    layer: int | None
    """Its decoder layer. MTP layers count on from the last of those, as in Hugging Face."""

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True, eq=False)
class Model:
    family: Family
    given: Mapping[str, Any]
    """The keys that were stated, in the spelling of `usual_keys`."""
    trainer: Trainer = "graph"
    has_default_sizes: bool = True

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], trainer: Trainer = "graph") -> "Model | None":
        """From a job's model keys, over its config.json's. None for an unknown family."""
        family = family_named(keys.get("model_type") or keys.get("type"))
        return cls(family, usual_keys(keys), trainer) if family else None

    @classmethod
    def from_names(cls, names: Collection[str]) -> "Model | None":
        """The family and options that parameter names show. Its sizes are unknown."""
        parts = [found.groups() for found in map(_IN_LAYER.fullmatch, names) if found]
        tails = {tail.removeprefix(f"{MTP_LAYER}.") for _, _, tail in parts}
        prefixes = {prefix for prefix, _, _ in parts}
        fitting = (
            f for f in FAMILIES if f.layer_prefix in prefixes and tails.intersection(f.marks)
        )
        if not (family := next(fitting, None)):
            return None
        present = tails.union(names)
        shown = options_shown([w for w in _all_weights(family) if w.name in present])
        trainer: Trainer = "pynative" if shown.pop("pynative", False) else "graph"
        return cls(family, {"tie_word_embeddings": True, **shown}, trainer, has_default_sizes=False)

    def with_keys(self, keys: Mapping[str, Any]) -> "Model":
        return replace(self, given={**self.given, **usual_keys(keys)})

    @cached_property
    def keys(self) -> dict[str, Any]:
        """With the family's defaults."""
        defaults = self.family.defaults.items()
        kept = {key: v for key, v in defaults if self.has_default_sizes or isinstance(v, bool)}
        return {**kept, **self.given}

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.keys)

    @property
    def layers(self) -> int | None:
        """Without the MTP layers."""
        return self._size("layers")

    @property
    def mtp_layers(self) -> int | None:
        if not self.family.mtp:
            return 0
        return None if self.layers is None else self._size("mtp_layers")

    @property
    def heads(self) -> int | None:
        return self._size("heads")

    @property
    def kv_heads(self) -> int | None:
        return self._size("kv_heads")

    @property
    def experts(self) -> int | None:
        return self._size("experts") if self.family.moe else None

    def holds(self, conditions: str | None) -> bool:
        """Whether all the options of a `Weight.when` are as it says. None never holds."""
        return conditions is not None and all(
            self._is_on(word.lstrip("!")) != word.startswith("!") for word in conditions.split()
        )

    def weight(self, name: str) -> Weight | None:
        """The role of a parameter. It is found even if the options say that it is absent."""
        if not (found := _IN_LAYER.fullmatch(name)):
            return self._ends.get(name)
        prefix, _, tail = found.groups()
        if prefix == self.family.layer_prefix:
            return self._in_layer.get(tail)
        if prefix != MTP_PREFIX or not self.family.mtp:
            return None
        inner = tail.removeprefix(f"{MTP_LAYER}.")
        return self._in_mtp.get(tail) if inner == tail else self._staged_last.get(inner)

    def parameters(self) -> dict[str, Parameter] | None:
        """Every parameter of the network, by name. None where a size is unknown."""
        try:
            return self.require_parameters()
        except UnknownSizeError:
            return None

    def require_parameters(self) -> dict[str, Parameter]:
        return self._parameters

    def require_same_heads(self, other: "Model", ours: str, theirs: str) -> None:
        """Other head counts can give equal shapes, with q, k and v in other rows."""
        a, b = (model.given.get("num_attention_heads") for model in (self, other))
        if a and b and a != b:
            raise StratckptError(
                f"{ours} has {a!r:.20} attention heads, and {theirs} has {b!r:.20}",
                hint="check that both are one model's",
            )

    def keeps_float32(self, weight: Weight) -> bool:
        return self.holds(weight.float32_when)

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:
        dtype = str(self.keys.get("params_dtype", "float32")).lower()
        dtype = _DTYPE_NAMES.get(dtype, dtype)
        found = {}
        for prefix, layer, weights in self._scopes():
            for weight in (weight for weight in weights if self.holds(weight.when)):
                name, own = prefix + weight.name, "float32" if self.keeps_float32(weight) else dtype
                found[name] = Parameter(name, weight, self._shape(weight), own, layer)
        return found

    def _scopes(self) -> Iterator[tuple[str, int | None, Iterable[Weight]]]:
        family, count = self.family, self.sizes.layers
        yield "", None, family.ends
        for layer in range(count):
            yield f"{family.layer_prefix}.{layer}.", layer, self._layer(layer)
        for number in range(self.mtp_layers or 0):
            prefix, layer = f"{MTP_PREFIX}.{number}.", count + number
            yield prefix, layer, family.mtp
            inner = (replace(weight, stage="last") for weight in self._layer(count - 1))
            yield f"{prefix}{MTP_LAYER}.", layer, inner

    def _layer(self, number: int) -> list[Weight]:
        family, frequency = self.family, self.keys.get("moe_layer_freq", 1)
        if isinstance(frequency, list):
            is_moe = frequency[number : number + 1] == [1]
        else:
            first_moe = self.sizes.of("first_k_dense_replace", 0)
            is_moe = number >= first_moe and number % (self.sizes.of("moe_layer_freq", 1) or 1) == 0
        uses_moe = family.moe and (is_moe or not family.dense)
        return [*family.attention, *(family.moe if uses_moe else family.dense)]

    def _shape(self, weight: Weight) -> Shape:
        sizes = self.sizes
        rows = sum(sizes[length] for length in weight.rows.values())
        if weight.columns is None:
            return (rows,)
        if not weight.is_routed:
            return rows, sizes[weight.columns]
        stacked = sizes.experts, sizes[weight.columns]
        return (*stacked, rows) if self.trainer == "pynative" else (stacked[0] * stacked[1], rows)

    def _size(self, name: str) -> int | None:
        try:
            return self.sizes[name]
        except UnknownSizeError:
            return None

    def _is_on(self, option: str) -> bool:
        if option == "pynative" or (option == "mla_qkv_concat" and self.trainer == "pynative"):
            return self.trainer == "pynative"
        return bool(self.keys.get(option)) or option == self.keys.get(_BALANCING)

    def _by_name(self, weights: Sequence[Weight]) -> dict[str, Weight]:
        """Of two with one name, the one whose options hold."""
        return {w.name: w for w in sorted(weights, key=lambda weight: self.holds(weight.when))}

    @cached_property
    def _ends(self) -> dict[str, Weight]:
        return self._by_name(self.family.ends)

    @cached_property
    def _in_layer(self) -> dict[str, Weight]:
        return self._by_name([*self.family.attention, *self.family.dense, *self.family.moe])

    @cached_property
    def _in_mtp(self) -> dict[str, Weight]:
        return self._by_name(self.family.mtp)

    @cached_property
    def _staged_last(self) -> dict[str, Weight]:
        return {name: replace(weight, stage="last") for name, weight in self._in_layer.items()}


def options_shown(present: Iterable[Weight]) -> dict[str, bool]:
    """What the presence of some weights proves: the conditions that all of a name's share."""
    by_name: dict[str, set[str]] = {}
    for weight in present:
        words = set(weight.when.split())
        by_name[weight.name] = by_name.get(weight.name, words) & words
    return {word.lstrip("!"): word[0] != "!" for words in by_name.values() for word in words}


def _all_weights(family: Family) -> list[Weight]:
    return [*family.ends, *family.attention, *family.dense, *family.moe, *family.mtp]
