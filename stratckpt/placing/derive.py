"""From a source and a parallelism to the strategy that the trainer would save.

`inventory` lists the parameters, `cutting` gives each its layout, and `staging` its stages.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stratckpt.core import names
from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.jobs.batch import read_batch
from stratckpt.jobs.constraints import obstacles
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.origin.evidence import STACKED_EXPERTS, Evidence
from stratckpt.placing import rescaling
from stratckpt.placing.cutting import SEE_DEGREES, Cut, Cutting
from stratckpt.placing.inventory import Inventory
from stratckpt.placing.notes import Notes
from stratckpt.placing.staging import Staging
from stratckpt.results.degrees import Derivation
from stratckpt.strategy.files import PIPELINE_LINKS, TABLE_LOOKUPS
from stratckpt.strategy.model import Stage, Strategy


@dataclass(frozen=True)
class Derived:
    """A target's strategy, and what comes with it."""

    strategy: Strategy
    parallelism: Parallelism
    derivation: Derivation
    guesses: tuple[Problem, ...]
    """The choices that nothing settles. No weights are written on them unless the user accepts."""
    keys: Mapping[str, Any]
    """Dotted keys that a job must have for these layouts, where no YAML was given."""


@dataclass(frozen=True)
class Deriver:
    """Derives any number of targets from one source."""

    inventory: Inventory
    evidence: Evidence
    like: Parallelism | None = None

    def by_parallelism(self, new: Parallelism) -> Derived:
        return self.agreed(lambda _: new)

    def derive(self, new: Parallelism) -> Derived:
        inventory, old = self.inventory, self.evidence.parallelism
        self.require_fit(new)
        cutting = self.cutting(new)
        staging = Notes()
        stages_of = self.staging.deal(new, staging)
        path = inventory.source.strategy.path
        stages = {number: Stage(number, path=path) for number in range(new.pp)}
        for kind in inventory.kinds:
            first = cutting.cut(kind)
            for name in kind.names:
                own = stages_of[name]
                for number in own:
                    is_tied_copy = len(own) > 1 and number == own[-1]
                    cut = cutting.cut(kind, is_tied_copy=True) if is_tied_copy else first
                    self._enter(stages[number], name, cut, new)
                    self._enter_operators(stages[number], name, cut, own)
        if new.is_staged_like(old):
            self._enter_links(stages, new)
        held = Counter(new.layer_stages)
        layers = tuple(held[stage] for stage in range(new.pp)) if held else ()
        notes = cutting.notes()
        if new.mp != old.mp and any(kind.shape is None for kind in inventory.kinds):
            notes.remark(f"shapes are unknown, so they are taken to divide by mp {new.mp}")
        if cutting.optimizer.goes_by_size:
            new = replace(new, opt_threshold_kib=cutting.optimizer.threshold_kib)
        unsettled = staging.guesses | notes.guesses
        guesses = tuple(Problem(text, path, hint=way_out) for text, way_out in unsettled.items())
        said = (*staging.remarks, *notes.remarks, *(() if inventory.is_for_launch else unsettled))
        derivation = Derivation(old.setting, new.setting, layers, said)
        return Derived(Strategy(path, stages), new, derivation, guesses, notes.keys)

    def require_fit(self, new: Parallelism) -> None:
        """Raise unless the trainer can build this model with these degrees."""
        inventory = self.inventory
        if new.devices > MAX_DEVICES:
            raise StratckptError(f"{new.devices} devices are past the limit of {MAX_DEVICES}")
        if inventory.model and new.trainer not in inventory.model.family.trainers:
            raise inventory.model.family.lacks(new.trainer)
        if new.trainer == "pynative" and new.pp > 1 and not all(map(all, new.chunks)):
            raise StratckptError("the pynative trainer needs a layer in every chunk")
        if new.ep > 1 and new.ep != self.evidence.parallelism.ep and not self.has_experts:
            raise StratckptError(f"ep is {new.ep}, but no weight of the source holds experts")
        for obstacle in obstacles(new, inventory.counts):
            raise StratckptError(obstacle.message, hint=SEE_DEGREES)

    @cached_property
    def has_experts(self) -> bool:
        named = (STACKED_EXPERTS.search(kind.names[0]) for kind in self.inventory.kinds)
        return self.evidence.parallelism.ep > 1 or any(named)

    @cached_property
    def staging(self) -> Staging:
        inventory = self.inventory
        old = self.evidence.parallelism
        if not inventory.source.has_layouts:  # Whatever its job was, it is all on one stage now.
            old = Parallelism(trainer=old.trainer)
        return Staging(inventory.roles, inventory.layers, old, inventory.strategies)

    def cutting(self, new: Parallelism) -> Cutting:
        old, source = self.evidence.parallelism, self.inventory.source
        if not source.has_layouts:
            old = Parallelism(dp=source.strategy.devices, trainer=old.trainer)
        return Cutting(self.inventory, [old, *filter(None, [self.like])], new)

    def agreed(self, target_for: Callable[[Evidence], Parallelism]) -> Derived:
        """Derive the target, and raise if another reading of the source would give another."""
        derived = self.derive(target_for(self.evidence))
        for rival in self.evidence.rivals:
            reading = Evidence(rival, self.evidence.model)
            try:
                other = replace(self, evidence=reading).derive(target_for(reading))
            except StratckptError:
                continue
            self._require_alike(derived, other)
        return derived

    def _require_alike(self, a: Derived, b: Derived) -> None:
        theirs = b.strategy.parameters
        if a.strategy.devices != b.strategy.devices or not all(
            spec.layout.places_like(theirs[name][stage.number].layout)
            for stage, name, spec in a.strategy.entries()
        ):
            raise StratckptError(
                f"{self.evidence.doubt}, and these lead to different outputs",
                where=a.strategy.path,
                hint="give --config, the YAML of the job that saved it, which states its model "
                "and expert parallelism; or give the compiler's strategy with --to",
            )

    def _enter(self, stage: Stage, name: str, cut: Cut, new: Parallelism) -> None:
        """List a parameter in a stage, with its optimizer state and accumulator laid out alike."""
        if cut.spec is None:
            return
        state = self.inventory.states[name]
        accumulator = f"{names.ACCUMULATOR}.{name}"
        if not self._accumulates(new):
            state = [one for one in state if one != accumulator]
        elif state and not self._lists_accumulators:
            state = [*state, accumulator]
        stage.parameters |= dict.fromkeys([name, *state], cut.spec)

    def _accumulates(self, new: Parallelism) -> bool:
        """Whether the new job adds up gradients in parameters of their own."""
        inventory = self.inventory
        if new.trainer == "pynative" or new.pp > 1:
            return new.trainer == "graph"
        if inventory.job and inventory.lists_all:
            return read_batch(inventory.job.config, new).micro_count > 1
        return self._lists_accumulators and inventory.source.strategy.stage_count == 1

    @cached_property
    def _lists_accumulators(self) -> bool:
        """Whether the source lists accumulators. It has only those that the compiler makes."""
        return any(map(names.is_accumulator, self.inventory.source.owners))

    def _enter_operators(self, stage: Stage, name: str, cut: Cut, own: tuple[int, ...]) -> None:
        originals = self.inventory.operators[cut.template][name]
        for operator, cuts in zip(originals, cut.operators, strict=False):
            # A tied table is looked up in the first stage, and multiplied in the last.
            if len(own) == 1 or (operator.primitive in TABLE_LOOKUPS) != (stage.number == own[-1]):
                stage.operators[operator.name] = cuts

    def _enter_links(self, stages: dict[int, Stage], new: Parallelism) -> None:
        """Carry over Send and Receive entries, which hold while the stages' boundaries stay."""
        old = self.evidence.parallelism.mesh
        for link in self.inventory.source.strategy.operators():
            if link.primitive in PIPELINE_LINKS and (old.dp > 1 or new.replicas == 1):
                cuts = rescaling.rescale_operator(link, None, old, new.mesh)
                stages[link.stage].operators[link.name] = cuts
