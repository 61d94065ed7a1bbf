"""From a source and some degrees to the strategy that the compiler would save."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.core.layout import Layout
from stratckpt.core.limits import MAX_DEVICES
from stratckpt.core.mesh import LayoutError
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.jobs.derivation import roles
from stratckpt.jobs.derivation.optimizer import OptimizerSharding
from stratckpt.jobs.derivation.roles import UnknownRoleError
from stratckpt.jobs.derivation.setting import Split, setting_of
from stratckpt.jobs.derivation.staging import Staging
from stratckpt.operators.cluster import CLUSTER_SIZES, is_cluster_size
from stratckpt.options import Degrees
from stratckpt.results import Candidate, Derivation, Setting
from stratckpt.strategy.files import PIPELINE_LINKS, TABLE_LOOKUPS, Operator
from stratckpt.strategy.model import Stage, Strategy
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import counted, some

_USE_THE_COMPILER = "keep that degree, or give the compiler's strategy with --to"
_SEE_DEGREES = "`stratckpt infer degrees` lists the settings that fit"


class Deriver:
    """Derives any number of targets from one source."""

    def __init__(self, source: Outline, like: Strategy | None) -> None:
        self.source = source
        strategy = source.strategy.require_whole()
        if not strategy.parameters:
            raise StratckptError("it has no parameter layouts to start from", where=strategy.path)
        self.like = like.require_whole() if like else None
        self.strategies = [strategy, *filter(None, [self.like])]
        self.setting = setting_of(strategy)
        self.known = set(strategy.parameters)
        self.state = {name: names.parameter_of(name, self.known) for name in strategy.parameters}
        self.parameters = [name for name, own in self.state.items() if own is None]
        self.staging = Staging(self.parameters, self.strategies)
        self._splits = {strategy: Split.of(strategy) for strategy in self.strategies}

    def derive(self, degrees: Degrees) -> tuple[Strategy, Derivation]:
        old = self.setting
        pp = degrees.pp or len(degrees.stage_layers) or old.pp
        new = Setting(
            degrees.dp or old.dp, degrees.mp or old.mp, pp, degrees.opt_shard or old.opt_shard
        )
        notes = self._check(new, degrees)
        split, template = Split(new.dp, new.mp), self._template(new, notes)
        is_restaged = bool(degrees.stage_layers) or degrees.pp is not None
        stages_of = self.staging.deal(pp, degrees.stage_layers, notes) if is_restaged else None
        stages_of = stages_of or self.staging.unchanged()
        optimizer = OptimizerSharding(new.opt_shard, degrees, self.source, self.strategies)

        stages = {number: Stage(number, path=self.source.strategy.path) for number in range(pp)}
        for name in self.parameters:
            for number in stages_of[name]:
                is_last = len(stages_of[name]) > 1 and number == stages_of[name][-1]
                try:
                    layout, operators = self._rescale(name, template, split, is_last)
                    stages[number].parameters[name] = self._spec(name, layout, optimizer)
                except (LayoutError, UnknownRoleError) as error:
                    hint = (
                        _USE_THE_COMPILER if isinstance(error, UnknownRoleError) else _SEE_DEGREES
                    )
                    raise StratckptError(f"{name}: {error.message}", hint=hint) from None
                # A tied table is looked up in the first stage, and multiplied in the last.
                if len(stages_of[name]) > 1:
                    operators = [o for o in operators if (o.primitive in TABLE_LOOKUPS) != is_last]
                stages[number].operators |= {operator.name: operator.cuts for operator in operators}
        self._add_state(stages, new)
        if stages_of == self.staging.unchanged():
            self._add_links(stages, split)

        notes += optimizer.notes()
        layers = self.staging.layers_per_stage(stages_of, pp)
        derivation = Derivation(old, new, layers, tuple(notes))
        return Strategy(self.source.strategy.path, stages), derivation

    def candidates(self, devices: int, degrees: Degrees) -> Iterator[Candidate]:
        if not 1 <= devices <= MAX_DEVICES:
            raise StratckptError(f"devices is {devices}; expected 1 to {MAX_DEVICES}")
        divisors = [n for n in range(1, devices + 1) if devices % n == 0]
        for pp in (n for n in divisors if n <= max(1, self.staging.layer_count)):
            for mp in (n for n in divisors if devices // pp % n == 0):
                dp = devices // pp // mp
                setting = Setting(dp, mp, pp, degrees.opt_shard or self.setting.opt_shard)
                try:
                    strategy, _ = self.derive(replace(degrees, dp=dp, mp=mp, pp=pp))
                except StratckptError as error:
                    yield Candidate(setting, None, error.message)
                    continue
                sizes = [self.source.rank_bytes(stage) for stage in strategy.stages.values()]
                yield Candidate(setting, None if None in sizes else max(filter(None, sizes)), None)

    def _check(self, new: Setting, degrees: Degrees) -> list[str]:
        devices = new.dp * new.mp * new.pp
        if devices > MAX_DEVICES:
            raise StratckptError(f"{devices} devices are past the limit of {MAX_DEVICES}")
        if degrees.stage_layers and len(degrees.stage_layers) != new.pp:
            stages = counted(len(degrees.stage_layers), "stage")
            raise StratckptError(f"--stage-layers has {stages}, but --pp is {new.pp}")
        for glob in degrees.opt_exclude:
            names.require_match(glob, self.parameters, "--opt-exclude")
        notes = []
        if not is_cluster_size(devices):
            notes.append(f"MindSpore 2.10 runs on {CLUSTER_SIZES} devices, not {devices}")
        if new.mp != self.setting.mp and len(self.source.shapes) < len(self.known):
            notes.append(f"shapes are unknown, so they are taken to divide by mp {new.mp}")
        return notes

    def _template(self, new: Setting, notes: list[str]) -> Strategy:
        """The strategy whose cuts are rescaled: the source's own, if it can tell."""
        source = self.source.strategy
        template = source
        if self.like and self.setting.mp == 1 and (new.mp > 1 or not any(source.operators())):
            template = self.like
            notes.append(f"cuts are those of {self.like.path} ({setting_of(self.like)})")
        old = self._splits[template]
        if old.mp == 1 and new.mp > 1:
            raise StratckptError(
                f"with mp 1 no weight is cut, so nothing says how mp {new.mp} would cut them",
                where=template.path,
                hint="give --like STRATEGY, any strategy of this model with mp above 1",
            )
        if absent := [name for name in self.parameters if name not in template.parameters]:
            doubtful = [name for name in absent if not names.is_per_rank(name)]
            if doubtful and new.mp > 1:
                raise StratckptError(
                    f"it has no layout for {some(doubtful)}",
                    where=template.path,
                    hint="--like takes a strategy of the same model, with every stage",
                )
        if old.dp == 1 and new.dp > 1 and any(template.operators()):
            notes.append("with dp 1 no batch is cut; every operator is taken to cut its own by dp")
        following = [
            n
            for _, n, s in template.entries()
            if n in self.known and not self.state[n] and roles.follows_dp(s.layout, old)
        ]
        if following and old != Split(new.dp, new.mp):
            notes.append(
                f"cut across data-parallel ranks too, as in the source: {some(fold(following))}"
            )
        return template

    def _rescale(
        self, name: str, template: Strategy, new: Split, is_last: bool
    ) -> tuple[Layout, list[Operator]]:
        strategy = template if name in template.parameters else self.source.strategy
        old = self._splits[strategy]
        spec = list(strategy.parameters[name].values())[-1 if is_last else 0]
        shape = self.source.shapes.get(name)
        if shape is not None and spec.ndim > len(shape):
            spec = spec.fitted(shape)
        layout = roles.rescale_layout(spec.layout, old, new)
        originals = self._operators[strategy][name]
        operators = [
            o._replace(cuts=roles.rescale_operator(o, spec.layout, old, new)) for o in originals
        ]
        for original, operator in zip(originals, operators, strict=True):
            weight = roles.weight_input(original, spec.layout)
            if old != new and original.cuts and original.cuts[weight] == spec.layout.mesh_cuts:
                return roles.infer_again(operator, weight, layout), operators
        return layout, operators

    def _spec(self, name: str, layout: Layout, optimizer: OptimizerSharding) -> LayoutSpec:
        original = next(iter(self.source.strategy.parameters[name].values()))
        if (shape := self.source.shapes.get(name)) is not None:
            layout.grid(shape)
        return replace(
            optimizer.apply(name, layout, shape),
            tensor_shape=shape,
            split_shape=original.split_shape,
            indices_offset=original.indices_offset,
            field=original.field,
        )

    def _add_state(self, stages: dict[int, Stage], new: Setting) -> None:
        """Optimizer state copies its parameter's layout. Pipelines add gradient accumulators."""
        state = {name: own for name, own in self.state.items() if own}
        if new.pp == 1 and self.setting.pp > 1:
            state = {name: own for name, own in state.items() if not names.is_accumulator(name)}
        elif new.pp > 1 and self.setting.pp == 1:
            state |= {f"{names.ACCUMULATOR}.{own}": own for own in state.values()}
        for stage in stages.values():
            held = stage.parameters
            held |= {name: held[own] for name, own in state.items() if own in held}

    def _add_links(self, stages: dict[int, Stage], new: Split) -> None:
        """Send and Receive entries hold only while the stages' boundaries stay where they are."""
        old = self._splits[self.source.strategy]
        for link in self.source.strategy.operators():
            if link.primitive in PIPELINE_LINKS and (old.dp > 1 or new.dp == 1):
                stages[link.stage].operators[link.name] = roles.rescale_operator(
                    link, None, old, new
                )

    @cached_property
    def _operators(self) -> dict[Strategy, dict[str, list[Operator]]]:
        """For each strategy, the operators that are named for each parameter."""
        found: dict[Strategy, dict[str, list[Operator]]] = {}
        for strategy in self.strategies:
            by_parameter = found[strategy] = defaultdict(list)
            for operator in strategy.operators():
                if operator.primitive not in PIPELINE_LINKS:
                    by_parameter[operator.parameter].append(operator)
        return found
