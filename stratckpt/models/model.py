"""One network: a family, its options and, where they are known, its sizes."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from stratckpt.core.box import Shape
from stratckpt.errors import StratckptError
from stratckpt.models.adapters import Factor, Lora, Naming
from stratckpt.models.families import FAMILIES, family_named
from stratckpt.models.family import Family, Weight
from stratckpt.models.forward import Forward, JobKeys, Keys, Trainer
from stratckpt.models.sizes import Sizes, UnknownSizeError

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
        return 4 if self.dtype.endswith("32") else 2


@dataclass(frozen=True, eq=False)
class Model:
    family: Family
    given: Keys
    """The keys that were stated, in the usual spelling."""
    trainer: Trainer = "graph"
    has_default_sizes: bool = True
    """Whether a key that is not stated has its default. If not, it is unknown."""
    settled: Forward | None = None
    """What it computes, where that is not read from `given`: config.json's, or a record's."""
    written: Keys = field(default_factory=dict)
    """A job's keys as it spells them, over those of its pretrained_model_dir."""
    unknown_keys: tuple[str, ...] = ()
    """Keys of a job's own that the family's tables do not classify."""
    lora: Lora | None = None

    @classmethod
    def of_job(
        cls,
        own: Keys,
        trainer: Trainer = "graph",
        *,
        inherited: Keys | None = None,
        lacks_folder: bool = False,
        names: Collection[str] = (),
    ) -> "Model | None":
        """The model of a job's own keys, over its config.json's. None for an unknown family.

        With `lacks_folder`, that config.json is not here, and `names` may show the family.
        """
        written = {**(inherited or {}), **own}
        family = family_named(kind := written.get("model_type") or written.get("type"))
        if lacks_folder and not kind and (named := cls.from_names(names)):
            family = named.family
        if not family:
            return None
        ignored = {*family.job.ignored}
        if family.is_legacy and "model_type" not in written:  # It has names of its own for these.
            ignored |= {*family.job.spellings}
        taken, stated = (
            family.job.usual({key: value for key, value in keys.items() if key not in ignored})
            for keys in (inherited or {}, own)
        )
        given = taken | stated
        if _names_network(given.get("architectures"), family):
            del given["architectures"]
        unknown = tuple(sorted(map(str, stated.keys() - family.known_keys)))
        return cls(family, given, trainer, not lacks_folder, None, written, unknown)

    @classmethod
    def from_names(cls, names: Collection[str]) -> "Model | None":
        """The family and options that parameter names show. All else is unknown."""
        lora = Lora.shown_by(names)
        names = {f.base if (f := Factor.named(n)) else n for n in names} if lora else names
        parts = [found.groups() for found in map(_IN_LAYER.fullmatch, names) if found]
        tails = {tail.removeprefix(f"{MTP_LAYER}.") for _, _, tail in parts}
        prefixes = {prefix for prefix, _, _ in parts}
        fitting = (
            f for f in FAMILIES if f.layer_prefix in prefixes and tails.intersection(f.marks)
        )
        if not (family := next(fitting, None)):
            return None
        present = tails.union(names)
        shown = options_shown([w for w in family.weights if w.name in present])
        is_pynative = shown.pop("pynative", False) or (lora and lora.naming is Naming.PYNATIVE)
        trainer = "pynative" if is_pynative else family.trainers[0]
        given = {"tie_word_embeddings": family.can_tie_head, **shown}
        return cls(family, given, trainer, has_default_sizes=False, settled={}, lora=lora)

    def with_keys(self, keys: Keys) -> "Model":
        return replace(self, given={**self.given, **self.family.job.usual(keys)})

    def completed_by(self, other: "Model | None") -> "Model":
        """This model, with `other`'s sizes and forward pass wherever its own are unknown."""
        if other is None or other.family.layer_prefix != self.family.layer_prefix:
            return self
        rows = {row.key for row in self.family.forward}
        forward = {key: value for key, value in other.forward.items() if key in rows}
        model = replace(self, settled={**forward, **self.forward})
        if self.has_default_sizes:
            return model
        sizes = {key: other.keys[key] for key in self.family.defaults if key in other.keys}
        return replace(
            model, given=sizes | {**self.given}, has_default_sizes=other.has_default_sizes
        )

    @cached_property
    def keys(self) -> dict[str, Any]:
        """The stated keys, over the family's defaults."""
        defaults = {**self.family.defaults, **self.family.options}.items()
        kept = {key: v for key, v in defaults if self.has_default_sizes or isinstance(v, bool)}
        return {**kept, **self.given}

    @cached_property
    def forward(self) -> Forward:
        """What it computes beyond its tensors: each known value of the family's table."""
        if self.settled is not None:
            return self.settled
        job = JobKeys(self.given, self.trainer)
        return {
            row.key: row.in_job(job)
            for row in self.family.forward
            if self.has_default_sizes or self.given.keys() >= {*row.inherited}
        }

    @property
    def repairs(self) -> dict[str, Any]:
        """The keys to add to a job, without which MindFormers misreads those that it has."""
        needed = self.family.job.repairs(self.written, self.sizes) if self.has_default_sizes else {}
        return {key: value for key, value in needed.items() if self.written.get(key) != value}

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.keys, self.family.lengths)

    @property
    def layers(self) -> int | None:
        """How many decoder layers there are, without the MTP layers."""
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
        """Whether the model's options meet `conditions`, spelt as in `Weight.when`.

        False for None.
        """
        return conditions is not None and all(
            self._is_on(word.lstrip("!")) != word.startswith("!") for word in conditions.split()
        )

    def weight(self, name: str) -> Weight | None:
        """The role of a parameter. It is found even if the options say that it is absent."""
        factor = Factor.named(name)
        if not (weight := self._listed(factor.base if factor else name)):
            return None
        weight = factor.role(weight) if factor else weight
        return self.lora.role(name, weight) if self.lora else weight

    def _listed(self, name: str) -> Weight | None:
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
        """Raise if the head counts differ.

        Shapes may still be equal, with q, k and v in other rows.
        """
        a, b = (model.given.get("num_attention_heads") for model in (self, other))
        if a and b and a != b:
            raise StratckptError(
                f"{ours} has {a!r:.20} attention heads, and {theirs} has {b!r:.20}",
                hint="check that both are one model's",
            )

    def has_experts(self, layer: int) -> bool:
        if not (self.family.moe and self.family.dense):
            return bool(self.family.moe)
        if isinstance(frequency := self.keys.get("moe_layer_freq"), list):
            return frequency[layer : layer + 1] == [1]
        every = self.sizes.of("moe_layer_freq", 1) or 1
        return layer >= self.sizes.of("first_k_dense_replace", 0) and layer % every == 0

    def keeps_float32(self, weight: Weight) -> bool:
        return self.holds(weight.float32_when)

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:
        found = {}
        for prefix, layer, weights in self._scopes():
            for weight in (weight for weight in weights if self.holds(weight.when)):
                name = prefix + weight.name
                found[name] = Parameter(
                    name, weight, self._shape(weight), self._dtype(weight), layer
                )
        return self._with_adapters(found, self.lora) if self.lora else found

    def _with_adapters(self, plain: Mapping[str, Parameter], lora: Lora) -> dict[str, Parameter]:
        found = {n: one._replace(weight=lora.role(n, one.weight)) for n, one in plain.items()}
        # A tied head has no weight of its own, and can be adapted all the same.
        heads = (w for w in self.family.ends if w.is_vocabulary and w.name not in plain)
        tied = (Parameter(w.name, w, self._shape(w), self._dtype(w), None) for w in heads)
        rank = lora.rank or 0
        for one in (*plain.values(), *tied) if rank else ():
            dtype = lora.dtype_of(one.weight, one.dtype).lower()
            for factor in lora.factors(one.name, one.weight):
                role = lora.role(factor.name, factor.role(one.weight))
                shape, own = factor.shape(one.shape, rank), _DTYPE_NAMES.get(dtype, dtype)
                found[factor.name] = Parameter(factor.name, role, shape, own, one.layer)
        return found

    def _dtype(self, weight: Weight) -> str:
        if weight.is_table or self.keeps_float32(weight):
            return "int32" if weight.is_table else "float32"
        stated = self.keys.get(weight.dtype_key) or self.keys.get("params_dtype", "float32")
        return _DTYPE_NAMES.get(dtype := str(stated).lower(), dtype)

    def _scopes(self) -> Iterator[tuple[str, int | None, Iterable[Weight]]]:
        family, count = self.family, self.sizes.layers
        yield "", None, family.ends
        for layer in range(count):
            yield f"{family.layer_prefix}.{layer}.", layer, self._layer(layer)
        for number in range(self.mtp_layers or 0):
            prefix, layer = f"{MTP_PREFIX}.{number}.", count + number
            yield prefix, layer, family.mtp
            inner = (replace(weight, stage="last") for weight in self._layer(layer))
            yield f"{prefix}{MTP_LAYER}.", layer, inner

    def _layer(self, number: int) -> list[Weight]:
        family, kinds = self.family, self.family.kinds_of_layer(self.sizes, number)
        mlp = family.moe if self.has_experts(min(number, self.sizes.layers - 1)) else family.dense
        return [w for w in (*family.attention, *mlp) if not w.in_layers or w.in_layers in kinds]

    def _shape(self, weight: Weight) -> Shape:
        sizes = self.sizes
        lengths = [sizes[length] for length in weight.rows.values()]
        rows = sum(lengths)
        if weight.columns is None:
            return (rows,)
        if weight.joined_dim:
            return lengths[0], len(lengths) * sizes[weight.columns]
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
        """Index weights by name. Of two with one name, the one whose options hold is kept."""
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
    """The options that these weights prove: the conditions that all weights of a name share."""
    by_name: dict[str, set[str]] = {}
    for weight in present:
        words = set(weight.when.split())
        by_name[weight.name] = by_name.get(weight.name, words) & words
    return {word.lstrip("!"): word[0] != "!" for words in by_name.values() for word in words}


def _names_network(stated: object, family: Family) -> bool:
    """Whether a job's `architectures` is a network of MindFormers' that this family describes."""
    name = stated[0] if isinstance(stated, list) and stated else stated
    own = {family.architecture.lower(), *["llamaforcausallm"] * family.is_legacy}
    return str(name).lower() in own
