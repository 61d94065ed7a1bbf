"""The parameters that a target must place, with all that is known of each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.box import Shape
from stratckpt.jobs import keys
from stratckpt.jobs.constraints import Counts
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import OptimizerShards
from stratckpt.models import Model, Parameter, Weight
from stratckpt.models.adapters import Factor
from stratckpt.origin.evidence import optimizer_shards_in
from stratckpt.origin.layers import Layers
from stratckpt.placing.counting import counts_shown
from stratckpt.strategy.files import PIPELINE_LINKS, Operator
from stratckpt.strategy.model import Strategy
from stratckpt.strategy.spec import LayoutSpec

_ONLY_TRAINABLE = "parallel.strategy_ckpt_config.only_trainable_params"


@dataclass(frozen=True, eq=False)
class Kind:
    """Parameters that are alike in all but their layer, so that one derivation serves them all."""

    names: list[str]
    role: Weight | None
    shape: Shape | None
    nbytes: int | None
    """The whole tensor's size, in the type that the new job holds it in."""
    specs: tuple[tuple[LayoutSpec, ...], ...]
    """In the source and in the strategy of --like, an entry for each stage that has it."""
    is_excluded: bool


@dataclass(frozen=True, eq=False)
class Inventory:
    """A source's parameters, grouped into kinds, with the evidence for their layouts."""

    source: Outline
    strategies: Sequence[Strategy]
    """The source's strategy, and that of --like."""
    model: Model | None
    job: Job | None
    """The job that the target is for."""
    opt_exclude: Sequence[str] = ()
    lists_all: bool = False
    """Whether to list parameters of the job that the source lacks."""

    @property
    def is_legacy(self) -> bool:
        return self.model is not None and self.model.family.is_legacy

    @property
    def is_for_launch(self) -> bool:
        """Whether a trainer will take the layouts up. A bare strategy may be any script's."""
        return self.job is not None or self.source.checkpoint is not None

    @cached_property
    def expected(self) -> dict[str, Parameter]:
        """The job's parameters. Empty unless it gives its model in full."""
        model = self.job and self.job.model
        return (model.parameters() or {}) if model and model.has_default_sizes else {}

    @cached_property
    def roles(self) -> dict[str, Weight | None]:
        """The role of each of the model's own parameters. None where no table has one."""
        model, source = self.model, self.source
        if not model:
            return dict.fromkeys(source.parameters)
        roles = {name: model.weight(name) for name in source.parameters}
        if source.checkpoint and not self.is_legacy:
            for name in source.checkpoint.tensors:  # Some buffers are saved without a layout.
                if name not in roles and (role := model.weight(name)) and model.holds(role.when):
                    roles[name] = role
        if self.lists_all:
            unlisted = {name: p.weight for name, p in self.expected.items() if name not in roles}
            if self.job and not source.checkpoint and self.job.config.get(_ONLY_TRAINABLE, True):
                unlisted = {n: w for n, w in unlisted.items() if w.is_trained and not w.is_frozen}
            roles |= unlisted
        return roles

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        tensors = self.source.checkpoint.tensors if self.source.checkpoint else {}
        stated = {name: parameter.shape for name, parameter in self.expected.items()}
        return (
            stated | {name: tensor.shape for name, tensor in tensors.items()} | self.source.shapes
        )

    @cached_property
    def layers(self) -> Layers:
        return Layers.of(self.roles, self.model)

    @cached_property
    def counts(self) -> Counts:
        shown = counts_shown((kind.role, kind.shape) for kind in self.kinds)
        stated = self.job.counts if self.job else Counts()
        names = "heads", "kv_heads", "experts"
        return Counts(self.layers.count, *(getattr(stated, n) or getattr(shown, n) for n in names))

    @cached_property
    def states(self) -> dict[str, list[str]]:
        """Each parameter's optimizer state, where the source lists it."""
        states = defaultdict(list)
        for name, owner in self.source.owners.items():
            states[owner].append(name)
        return states

    @cached_property
    def operators(self) -> list[dict[str, list[Operator]]]:
        """For each strategy, the operators that are named for each parameter."""
        found: list[dict[str, list[Operator]]] = [defaultdict(list) for _ in self.strategies]
        for strategy, by_parameter in zip(self.strategies, found, strict=True):
            for operator in strategy.operators():
                if operator.primitive not in PIPELINE_LINKS:
                    by_parameter[operator.parameter].append(operator)
        return found

    @cached_property
    def kinds(self) -> list[Kind]:
        kinds: dict[object, Kind] = {}
        for name, role in self.roles.items():
            shape = self.shapes.get(name)
            facts = (
                role,
                shape,
                None if shape is None else self._nbytes(name, shape),
                tuple(tuple(s.parameters.get(name, {}).values()) for s in self.strategies),
                names.matches(name, self.opt_exclude),
            )
            uses = tuple(tuple((o.primitive, o.cuts) for o in x[name]) for x in self.operators)
            state = tuple(state.partition(".")[0] for state in self.states[name])
            key = names.pattern_of(name), facts, uses, state
            (kinds.get(key) or kinds.setdefault(key, Kind([], *facts))).names.append(name)
        return list(kinds.values())

    @cached_property
    def optimizer_settings(self) -> list[OptimizerShards]:
        return list(map(optimizer_shards_in, self.strategies))

    @cached_property
    def uses_muon(self) -> bool:
        if self.job and self.job.config.get(keys.OPTIMIZER_TYPE):
            return self.job.uses_muon
        return any(name.startswith("muon_m.") for name in self.source.owners)

    @cached_property
    def model_as_trained(self) -> Model | None:
        """The model, with the optimizer among its options."""
        return self.model and self.model.with_keys({"muon": self.uses_muon})

    @cached_property
    def has_adapters(self) -> bool:
        """Whether the source or the target has LoRA adapters."""
        listed = (name for strategy in self.strategies for name in strategy.parameters)
        return bool(self.model and self.model.lora) or any(map(Factor.named, listed))

    def _nbytes(self, name: str, shape: Shape) -> int:
        if parameter := self.expected.get(name):
            return prod(shape) * parameter.element_bytes
        return self.source.nbytes(name, shape)
