"""From a source and a parallelism to the strategy that the trainer would save.

`inventory` lists the parameters, `cutting` gives each its layout, and `staging` its stages.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from stratckpt.core import names
from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.jobs.constraints import Counts, obstacles
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.options import Degrees
from stratckpt.origin.evidence import STACKED_EXPERTS, Evidence
from stratckpt.placing import rescaling
from stratckpt.placing.cutting import SEE_DEGREES, Cut, Cutting
from stratckpt.placing.inventory import Inventory, Kind
from stratckpt.placing.request import requested
from stratckpt.placing.staging import StagesByName, Staging
from stratckpt.results.degrees import Derivation
from stratckpt.strategy.files import PIPELINE_LINKS, TABLE_LOOKUPS
from stratckpt.strategy.model import Stage, Strategy


@dataclass(frozen=True)
class Derived:
    strategy: Strategy
    parallelism: Parallelism
    derivation: Derivation


@dataclass(frozen=True)
class Deriver:
    """Derives any number of targets from one source."""

    inventory: Inventory
    evidence: Evidence
    like: Parallelism | None = None

    def by_degrees(self, degrees: Degrees, devices: int | None = None) -> Derived:
        for glob in degrees.opt_exclude:
            names.require_match(glob, self.inventory.roles, "--opt-exclude")
        layers = self.inventory.layers.count
        return self._agreed(lambda reading: requested(reading, degrees, layers, devices))

    def by_parallelism(self, new: Parallelism) -> Derived:
        return self._agreed(lambda _: new)

    def derive(self, new: Parallelism) -> Derived:
        inventory, old = self.inventory, self.evidence.parallelism
        self.require_fit(new, counts_heads=inventory.job is not None)
        notes: list[str] = []
        if new.mp != old.mp and any(kind.shape is None for kind in inventory.kinds):
            notes.append(f"shapes are unknown, so they are taken to divide by mp {new.mp}")
        stages_of = self._staging.deal(new, notes)
        cutting = self._cutting(new)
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
        derivation = Derivation(old.setting, new.setting, layers, (*notes, *cutting.notes()))
        return Derived(Strategy(path, stages), new, derivation)

    def largest_rank(self, new: Parallelism) -> int | None:
        """Its bytes, if all shapes are known. Raises as `derive` does, and is much quicker."""
        cutting = self._cutting(new)
        sizes = {}
        for kind in self.inventory.kinds:
            sample = Stage(0)
            self._enter(sample, kind.names[0], cutting.cut(kind), new)
            sizes[kind] = self.inventory.source.rank_bytes(sample)
        held = self._kinds_by_stage(replace(new, dp=1, cp=1, mp=1, ep=1))
        if None in sizes.values():
            return None
        return max(sum((sizes[kind] or 0) * n for kind, n in stage.items()) for stage in held)

    def require_fit(self, new: Parallelism, *, counts_heads: bool) -> None:
        inventory = self.inventory
        if new.devices > MAX_DEVICES:
            raise StratckptError(f"{new.devices} devices are past the limit of {MAX_DEVICES}")
        if inventory.model and new.trainer not in inventory.model.family.trainers:
            family = inventory.model.family.name
            raise StratckptError(f"MindFormers has no {family} for the {new.trainer} trainer")
        if new.trainer == "pynative" and new.pp > 1 and not all(map(all, new.chunks)):
            raise StratckptError("the pynative trainer needs a layer in every chunk")
        if new.ep > 1 and new.ep != self.evidence.parallelism.ep and not self.has_experts:
            raise StratckptError(f"ep is {new.ep}, but no weight of the source holds experts")
        counts = inventory.counts if counts_heads else Counts(experts=inventory.counts.experts)
        for obstacle in obstacles(new, counts):
            raise StratckptError(obstacle.message, hint=SEE_DEGREES)

    @cached_property
    def has_experts(self) -> bool:
        named = (STACKED_EXPERTS.search(kind.names[0]) for kind in self.inventory.kinds)
        return self.evidence.parallelism.ep > 1 or any(named)

    @cached_property
    def _staging(self) -> Staging:
        inventory = self.inventory
        old = self.evidence.parallelism
        if not inventory.source.has_layouts:  # Whatever its job was, it is all on one stage now.
            old = Parallelism(trainer=old.trainer)
        return Staging(inventory.roles, inventory.layers, old, inventory.strategies)

    def _cutting(self, new: Parallelism) -> Cutting:
        old, source = self.evidence.parallelism, self.inventory.source
        if not source.has_layouts:
            old = Parallelism(dp=source.strategy.devices, trainer=old.trainer)
        return Cutting(self.inventory, [old, *filter(None, [self.like])], new)

    def _agreed(self, target_for: Callable[[Evidence], Parallelism]) -> Derived:
        """Stops where another reading of the source would give another target."""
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

    @cached_property
    def _dealt(self) -> dict[Parallelism, list[Counter[Kind]]]:
        return {}

    def _kinds_by_stage(self, pipeline: Parallelism) -> list[Counter[Kind]]:
        if pipeline not in self._dealt:
            stages_of: StagesByName = self._staging.deal(pipeline, [])
            held: list[Counter[Kind]] = [Counter() for _ in range(pipeline.pp)]
            for kind in self.inventory.kinds:
                for stage in (stage for name in kind.names for stage in stages_of[name]):
                    held[stage][kind] += 1
            self._dealt[pipeline] = held
        return self._dealt[pipeline]

    def _enter(self, stage: Stage, name: str, cut: Cut, new: Parallelism) -> None:
        """Optimizer state copies its parameter's layout. Graph pipelines add accumulators."""
        if cut.spec is None:
            return
        state = self.inventory.states[name]
        was_pipeline = self.inventory.source.strategy.stage_count > 1
        if new.trainer == "pynative" or (new.pp == 1 and was_pipeline):
            state = [one for one in state if not names.is_accumulator(one)]
        elif new.pp > 1 and state and not (was_pipeline and self._lists_operators):
            state = [*state, f"{names.ACCUMULATOR}.{name}"]
        stage.parameters |= dict.fromkeys([name, *state], cut.spec)

    @cached_property
    def _lists_operators(self) -> bool:
        """Whether the source is the compiler's own account, which has every accumulator."""
        return any(stage.operators for stage in self.inventory.source.strategy.stages.values())

    def _enter_operators(self, stage: Stage, name: str, cut: Cut, own: tuple[int, ...]) -> None:
        originals = self.inventory.operators[cut.template][name]
        for operator, cuts in zip(originals, cut.operators, strict=False):
            # A tied table is looked up in the first stage, and multiplied in the last.
            if len(own) == 1 or (operator.primitive in TABLE_LOOKUPS) != (stage.number == own[-1]):
                stage.operators[operator.name] = cuts

    def _enter_links(self, stages: dict[int, Stage], new: Parallelism) -> None:
        """Send and Receive entries hold only while the stages' boundaries stay where they are."""
        old = self.evidence.parallelism.mesh
        for link in self.inventory.source.strategy.operators():
            if link.primitive in PIPELINE_LINKS and (old.dp > 1 or new.replicas == 1):
                cuts = rescaling.rescale_operator(link, None, old, new.mesh)
                stages[link.stage].operators[link.name] = cuts
