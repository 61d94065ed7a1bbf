"""Adapters as peft stores them: the tensors' names, and what adapter_config.json means.

Routed experts are one parameter in transformers 5, so they have one pair of factors for gate and
up, and one for down. Expert e of E uses `B[:, e::E] @ A[e*r : (e+1)*r]`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import sqrt
from typing import Any

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box
from stratckpt.core.names import natural_order
from stratckpt.errors import StratckptError
from stratckpt.findings import FormatError
from stratckpt.models import Model
from stratckpt.models.huggingface import layer_of
from stratckpt.origin.adapters import alpha_from, plain_number
from stratckpt.text import dims, some
from stratckpt.views import building
from stratckpt.views.huggingface.plain import plain_names, with_whole_vectors
from stratckpt.views.lora.updates import Update, Updates

_PREFIX = "base_model.model."
_A, _B, _LENGTHS = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"
_EMBEDDING_A, _EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"
_FACTOR = re.compile(rf"(.+?)\.({_A}|{_B}|{_EMBEDDING_A}|{_EMBEDDING_B}|{_LENGTHS})(\.weight)?")
_WRAPPED = ".base_layer"
_EXPERTS = ".experts"
_EXPERT = re.compile(rf"(.*\{_EXPERTS})\.([0-9]+)\.(gate|up|down)_proj\.weight")
_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}

_UNDERSTOOD = """peft_type r lora_alpha use_rslora rank_pattern alpha_pattern use_dora bias
    modules_to_save target_modules target_parameters exclude_modules layers_pattern
    layers_to_transform init_lora_weights""".split()
_IDLE = """auto_mapping base_model_name_or_path eva_config inference_mode lora_dropout
    megatron_core peft_version qalora_group_size revision runtime_config task_type""".split()
"""Keys that have no bearing on the merged weights."""
_BASE_KEEPING_INITS = True, False, None, "gaussian", "eva", "orthogonal"


@dataclass(frozen=True)
class Settings:
    """An adapter_config.json."""

    keys: Mapping[str, Any]
    where: Any

    def __post_init__(self) -> None:
        """Refuse any feature that is not known to be handled, so that a new one is too."""
        if (kind := self.keys.get("peft_type")) != "LORA":
            raise StratckptError(
                f"peft_type is {kind!r:.40}; only LORA is merged", where=self.where
            )
        hint = "merge it with peft's own merge_and_unload"
        if (init := self.keys.get("init_lora_weights")) not in _BASE_KEEPING_INITS:
            message = f"init_lora_weights is {init!r:.40}, which may have changed the base"
            raise StratckptError(message, where=self.where, hint=hint)
        known = {*_UNDERSTOOD, *_IDLE}
        if others := [key for key, value in self.keys.items() if value and key not in known]:
            message = f"it sets {some(others, 4)}, which stratckpt does not handle"
            raise StratckptError(message, where=self.where, hint=hint)

    @property
    def alpha(self) -> float | None:
        stated = self.keys.get("lora_alpha")
        return None if stated is None else alpha_from(stated, self.where)

    def rank(self, module: str) -> int:
        rank = self._for_module("rank_pattern", module, self.keys.get("r"))
        if type(rank) is not int or rank < 1:
            raise FormatError(
                f"r is {rank!r:.20}; expected a number of at least 1", where=self.where
            )
        return rank

    def scale(self, module: str, rank: int, alpha: float) -> float:
        """The scale of a module whose factors have this rank. A pattern may overrule `alpha`."""
        if (stated := self.rank(module)) != rank:
            message = f"it gives {module} the rank {stated}, but its factors have rank {rank}"
            raise StratckptError(message, where=self.where)
        own = alpha_from(self._for_module("alpha_pattern", module, alpha), self.where)
        return own / (sqrt(rank) if self.keys.get("use_rslora") else rank)

    def stacks(self, module: str) -> list[str]:
        """The parameters of a module of experts that are adapted, in peft's order."""
        targets = self.keys.get("target_parameters") or []
        listed = [str(one) for one in targets] if isinstance(targets, list) else []
        return [s for s in _STACKS if any(f".{module}.{s}".endswith(f".{x}") for x in listed)]

    def _for_module(self, key: str, module: str, default: object) -> Any:
        patterns = self.keys.get(key) or {}
        try:
            found = (v for p, v in patterns.items() if re.match(rf"(.*\.)?({p})$", module))
            return next(found, default)
        except (re.error, AttributeError, OverflowError):
            message = f"{key} is not an object whose keys are regular expressions"
            raise FormatError(message, where=self.where) from None


def read_updates(tensors: Mapping[str, Tensor], settings: Settings, alpha: float) -> Updates:
    """A PEFT adapter's updates, under the names of transformers' modules."""
    factors: dict[str, dict[str, Tensor]] = {}
    replaced, originals = {}, {}
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX)
        if found := _FACTOR.fullmatch(name):
            factors.setdefault(found[1], {})[found[2]] = tensor
        elif "lora_" in name:
            raise StratckptError(f"{key} is not a known part of an adapter", where=settings.where)
        elif f"{_WRAPPED}." in name:
            originals[name.replace(_WRAPPED, "")] = tensor
        else:
            replaced[name] = tensor
    added: dict[str, Update] = {}
    for module, held in factors.items():
        if module.removesuffix(_WRAPPED).endswith(_EXPERTS):
            added.update(_expert_updates(module, held, settings, alpha))
        else:
            added[f"{module}.weight"] = _update(module, held, settings, alpha)
    if not added:
        raise StratckptError("it has no LoRA factors", where=settings.where)
    return Updates(settings.where, added, replaced, originals)


def under_plain_names(updates: Updates, model: Model) -> Updates:
    """A PEFT adapter's updates, for `model`'s plain tensors."""

    def plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        named = {name: building.renamed(tensor, name) for name, tensor in tensors.items()}
        return plain_names(named, model, updates.where)

    added = {model.family.hub.released_name(name): one for name, one in updates.added.items()}
    return Updates(updates.where, added, plain(updates.replaced), plain(updates.originals))


def written(
    updates: Updates, alpha: float, model: Model, base: str | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the config of a PEFT folder. `base` is where `model` is to be found."""

    def listed(modules: Iterable[str]) -> list[str]:
        """The modules to list in the config, without those of MTP layers.

        transformers builds no MTP layer, and peft takes an absent projection for an expert's.
        """
        layers = {one: layer_of(hub.released_name(one), model) or 0 for one in modules}
        built = (one for one, layer in layers.items() if layer < model.sizes.layers)
        return sorted(built, key=natural_order)

    hub = model.family.hub
    replaced = {hub.module_name(n): one for n, one in with_whole_vectors(updates.replaced).items()}
    added = {hub.module_name(name): update for name, update in updates.added.items()}
    tensors = dict(replaced)
    modules = []
    experts: dict[str, dict[tuple[int, str], Update]] = {}
    for name, update in added.items():
        if found := _EXPERT.fullmatch(name):
            experts.setdefault(found[1], {})[int(found[2]), found[3]] = update
        else:
            modules.append(module := name.removesuffix(".weight"))
            tensors |= {f"{module}.{_A}": update.right, f"{module}.{_B}": update.left}
    for module, held in experts.items():
        tensors |= _stacked(module, held)
    if stacked := next(filter(_EXPERT.fullmatch, replaced), None):
        message = f"{stacked} was trained whole, and peft cannot replace routed experts"
        raise StratckptError(message, where=updates.where, hint="give --as huggingface")
    saved = set(map(module_of, replaced))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "bias": "none",
        "r": next(iter(updates.added.values())).rank,
        "lora_alpha": plain_number(alpha),
        "lora_dropout": 0.0,
        "target_modules": listed(modules),
        "modules_to_save": listed(saved) or None,
    }
    if experts:  # Older releases of peft do not know the key.
        config["target_parameters"] = [f"{one}.{stack}" for one in experts for stack in _STACKS]
    named = (building.renamed(tensor, _PREFIX + name) for name, tensor in tensors.items())
    return {tensor.name: tensor for tensor in named}, config


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _update(module: str, held: Mapping[str, Tensor], settings: Settings, alpha: float) -> Update:
    is_dora = bool(settings.keys.get("use_dora"))
    if _EMBEDDING_A in held and not is_dora:
        a, b = _require(module, held, settings, _EMBEDDING_A, _EMBEDDING_B)
        update = Update.checked(building.transposed(a), building.transposed(b), 1, settings.where)
    elif _EMBEDDING_A in held:
        message = f"use_dora on an embedding, as on {module}, is not handled"
        raise StratckptError(message, where=settings.where)
    else:
        a, b = _require(module, held, settings, _A, _B, *[_LENGTHS] * is_dora)
        update = Update.checked(b, a, 1, settings.where, held.get(_LENGTHS))
    return update._replace(scale=settings.scale(module, update.rank, alpha))


def _require(
    module: str, held: Mapping[str, Tensor], settings: Settings, *parts: str
) -> tuple[Tensor, Tensor]:
    """A module's two factors. Raises unless it has just these parts."""
    if held.keys() != set(parts):
        message = f"{module} has {some(sorted(held), 5)}; its config calls for {some(parts, 5)}"
        raise StratckptError(message, where=settings.where)
    for tensor in (held[part] for part in parts[:2] if len(held[part].shape) != 2):
        message = f"{tensor.name} is {dims(tensor.shape)}; expected a matrix"
        raise StratckptError(message, where=settings.where)
    return held[parts[0]], held[parts[1]]


def _expert_updates(
    wrapper: str, held: Mapping[str, Tensor], settings: Settings, alpha: float
) -> Iterator[tuple[str, Update]]:
    """Each expert's update, from the factors of one stacked parameter.

    peft wraps the module once for each parameter, so the first has the longer name.
    """
    module = wrapper.removesuffix(_WRAPPED)
    stacks = settings.stacks(module)
    if len(stacks) < (1 if wrapper == module else 2):
        message = f"target_parameters does not say which parameter {wrapper} adapts"
        raise StratckptError(message, where=settings.where)
    stack = stacks[-1 if wrapper == module else 0]
    a, b = _require(wrapper, held, settings, _A, _B)
    width = Update.checked(b, a, 1, settings.where).rank
    rank = settings.rank(f"{module}.{stack}")
    parts = _STACKS[stack]
    if width % rank or b.shape[0] % len(parts):
        message = f"{b.name} is {dims(b.shape)}, which does not divide among experts of rank {rank}"
        raise StratckptError(message, where=settings.where)
    scale, rows = settings.scale(f"{module}.{stack}", rank, alpha), b.shape[0] // len(parts)
    for number, part in enumerate(parts):
        names = {f"{module}.{e}.{part}_proj.weight": rank for e in range(width // rank)}
        within = Box.whole(b.shape).with_rows(number * rows, (number + 1) * rows)
        lefts = building.split(b, names, dim=1, groups=rank, within=within)
        for left, right in zip(lefts, building.split(a, names), strict=True):
            yield left.name, Update(left, right, scale)


def _stacked(module: str, held: Mapping[tuple[int, str], Update]) -> dict[str, Tensor]:
    """The inverse of `_expert_updates`. An expert's gate and up have one A."""
    experts = sorted({expert for expert, _ in held})
    tensors: dict[str, Tensor] = {}
    for wrapper, parts in zip((module + _WRAPPED, module), _STACKS.values(), strict=True):
        rights = [held[expert, parts[0]].right for expert in experts]
        groups = rights[0].shape[0]
        lefts = [
            building.joined(part, [held[e, part].left for e in experts], dim=1, groups=groups)
            for part in parts
        ]
        tensors[f"{wrapper}.{_A}"] = building.joined(_A, rights)
        tensors[f"{wrapper}.{_B}"] = building.joined(_B, lefts)
    return tensors
