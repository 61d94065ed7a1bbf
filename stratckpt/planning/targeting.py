"""Giving each tensor its layout under a target strategy. No tensor is dropped or guessed at."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from stratckpt.checkpoint.checks.coverage import require_seen
from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Problem
from stratckpt.models.adapters import Factor
from stratckpt.options import Reading
from stratckpt.planning.plan import Entry
from stratckpt.risks import Risk
from stratckpt.strategy.model import LayoutLookup, Strategy
from stratckpt.strategy.spec import LayoutSpec, saved_layout
from stratckpt.text import counted, some


@dataclass(frozen=True)
class Assignment:
    strategy: Strategy
    """The target, with any map that JSON flattened nested again."""
    entries: Mapping[int, list[Entry]]
    """By stage."""
    unseen: Mapping[int, list[str]]
    """By stage, the tensors that it needs and that only other machines have."""

    @property
    def model_cuts(self) -> dict[str, tuple[int, ...]]:
        """How the model cuts each tensor, whatever the optimizer does."""
        return {t.name: layout.mesh_cuts for held in self.entries.values() for t, layout in held}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Assignment":
        """The same layouts, for other tensors of the same names and shapes."""
        entries = {
            stage: [Entry(tensors[tensor.name], layout) for tensor, layout in held]
            for stage, held in self.entries.items()
        }
        return replace(self, entries=entries)

    def require_in_view(self, source: Checkpoint, stages: Iterable[int]) -> None:
        require_seen(source, [name for stage in stages for name in self.unseen[stage]])


class Targeting:
    def __init__(
        self, source: Checkpoint, reading: Reading, *, keep_unlisted: bool = False
    ) -> None:
        self.source = source
        self.reading = reading
        self.keep_unlisted = keep_unlisted

    def unsharded(self) -> Assignment:
        """Every tensor whole, for a single file or a folder of parts."""
        tensors = self.source.tensors
        _note_accumulators(list(filter(names.is_accumulator, tensors)))
        entries = []
        for name, tensor in tensors.items():
            if not names.is_accumulator(name):
                self._require_same_ids(name, None)
                entries.append(Entry(tensor, Layout.replicated(len(tensor.shape))))
        unseen = [name for name in self.source.unseen if not names.is_accumulator(name)]
        return Assignment(Strategy(self.source.path, {}), {0: entries}, {0: unseen})

    def assign(self, target: Strategy) -> Assignment:
        target = self._fitted(target)
        lookup = LayoutLookup(target, self.source.names | target.parameters.keys())
        self._require_parameters(target, lookup)
        entries: dict[int, list[Entry]] = {stage: [] for stage in target.stages or [0]}
        unseen: dict[int, list[str]] = {stage: [] for stage in entries}
        unlisted, accumulators = [], []
        for name, tensor in self.source.tensors.items():
            if specs := _target_specs(lookup, name):
                for stage, spec in specs.items():
                    entries[stage].append(Entry(tensor, self._layout(tensor, spec, target)))
            elif names.is_accumulator(name):
                accumulators.append(name)
            else:
                unlisted.append(tensor)
        for name in self.source.unseen:
            everywhere = [] if names.is_accumulator(name) else entries
            for stage in _target_specs(lookup, name) or everywhere:
                unseen[stage].append(name)
        self._require_reason_for(unlisted, target)
        _note_accumulators(accumulators)
        for tensor in unlisted:
            entry = Entry(tensor, Layout.replicated(len(tensor.shape), target.stage_devices))
            for stage_entries in entries.values():
                stage_entries.append(entry)
        return Assignment(target, entries, unseen)

    def _layout(self, tensor: Tensor, spec: LayoutSpec, target: Strategy) -> Layout:
        self._require_same_ids(tensor.name, spec)
        return saved_layout(tensor.name, _fit(tensor, spec, target))

    def _source_spec(self, name: str) -> LayoutSpec | None:
        specs = self.source.strategy.parameters.get(name, {}) if self.source.strategy else {}
        return next(iter(specs.values()), None)

    def _require_same_ids(self, name: str, target: LayoutSpec | None) -> None:
        """Refuse a target in which a row would be looked up by another id.

        Rows move by position.
        """
        source = self._source_spec(name)
        if _id_shifts(source) == _id_shifts(target):
            return
        if source and target and source.is_manual and target.is_manual:
            raise StratckptError(
                f"{name}: the target's indices_offset {list(target.indices_offset)} would give "
                f"rows other ids than the source's {list(source.indices_offset)}",
                hint="use manual splits that agree on each row's id",
            )
        message = "a manual split's ids are not its row numbers, so lookups would get other rows"
        Risk.LOST_ROW_IDS.refuse(Problem(message, self.source.path, name), self.reading.accepted)

    def _fitted(self, target: Strategy) -> Strategy:
        def fitted(name: str, spec: LayoutSpec) -> LayoutSpec:
            own = self.source.parameter_of(name)
            if tensor := self.source.tensors.get(name) or self.source.tensors.get(own):
                return _fit(tensor, spec, target)
            listed = self._source_spec(own)
            return spec.regrouped(listed.ndim) if listed and listed.ndim < spec.ndim else spec

        return target.with_specs(fitted)

    def _require_parameters(self, target: Strategy, lookup: LayoutLookup) -> None:
        held = self.source.tensors.keys() | self.source.unseen.keys()
        absent = sorted(target.parameters.keys() - held)
        if not any(map(Factor.named, held)):  # A job starts fresh adapters on a base.
            absent = [name for name in absent if not Factor.named(name)]
        state = [name for name in absent if names.is_optimizer_state(name, lookup.known)]
        if parameters := sorted(set(absent) - set(state), key=names.natural_order):
            message = (
                f"{counted(len(parameters), 'parameter')} that the source lacks: {some(parameters)}"
            )
            if not self.reading.allow_missing and Risk.MISSING_WEIGHTS not in self.reading.accepted:
                raise StratckptError(
                    f"the target lists {message}",
                    where=target.path,
                    hint="check that both are one model's; --allow-missing goes on without them",
                )
            warn(f"going on without {message}")
        state = [name for name in state if not names.is_accumulator(name)]
        if state and self.source.has_optimizer_state:
            problem = Problem(
                f"the target lists optimizer state that the source lacks: {some(state)}",
                target.path,
                hint="--no-optimizer starts a fresh job from the weights",
            )
            Risk.OTHER_OPTIMIZER.refuse(problem, self.reading.accepted)

    def _require_reason_for(self, unlisted: list[Tensor], target: Strategy) -> None:
        """Raise for parameters that the target omits, as its last stage may be missing."""
        trained = set(self.source.owners.values())
        patterns = set(map(names.pattern_of, target.parameters))

        def is_doubtful(tensor: Tensor) -> bool:
            if tensor.has_layout:
                is_cut = any(p.layout.shards > 1 for one in tensor.stored for p in one.placements)
                # The pynative trainer gives buffers no layout when mp is 1.
                is_buffer = target.names_axes and tensor.name not in trained
                return is_cut or not (is_buffer or names.is_per_rank(tensor.name))
            # Where the source's strategy omits it too, it is whole in both jobs.
            is_weight = tensor.name in trained or names.pattern_of(tensor.name) in patterns
            return self.source.strategy is None and is_weight

        doubtful = [tensor.name for tensor in unlisted if is_doubtful(tensor)]
        doubtful = [name for name in doubtful if name not in self.source.owners]
        if not doubtful or not target.stages:
            return
        message = (
            f"no layout for {counted(len(doubtful), 'parameter')} of the source: {some(doubtful)}"
        )
        if not self.keep_unlisted:
            raise StratckptError(
                f"the target has {message}",
                where=target.path,
                hint="a later stage's strategy file may be missing. Frozen parameters get a layout "
                "with only_trainable_params=False; --keep-unlisted puts them whole on every rank",
            )
        warn(f"the target has {message}; they go whole to every rank")


def _target_specs(lookup: LayoutLookup, name: str) -> Mapping[int, LayoutSpec]:
    """A tensor's entries in the target. Only a job that lists accumulators has them."""
    is_unwanted = names.is_accumulator(name) and name not in lookup.strategy.parameters
    return {} if is_unwanted else lookup.specs(name)


def _fit(tensor: Tensor, spec: LayoutSpec, target: Strategy) -> LayoutSpec:
    try:
        return spec.fitted(tensor.shape)
    except LayoutError as error:
        hint = error.hint or "pick degrees that divide it; `stratckpt infer degrees` lists them"
        raise StratckptError(
            f"{tensor.name}: {error.message}", where=target.path, hint=hint
        ) from None


def _note_accumulators(left_out: list[str]) -> None:
    if left_out:
        warn(
            f"leaving out {counted(len(left_out), 'gradient accumulator')} (accu_grads.*), which "
            "the target does not have; they are scratch space"
        )


def _id_shifts(spec: LayoutSpec | None) -> dict[int, int]:
    """The rows at which id minus row number changes, with its new value."""
    shifts, current = {}, 0
    if spec and spec.is_manual:
        for row, first_id in zip(
            [0, *accumulate(spec.split_shape)], spec.indices_offset, strict=False
        ):
            if first_id - row != current:
                shifts[row] = current = first_id - row
    return shifts
