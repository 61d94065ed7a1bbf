"""The order of fused rows, which no weight file records.

A fused weight deals its segments (q, k, v, or gate and up) into groups. Either the number of groups
is fixed, and any cut of the weight is right; or it is the model-parallel degree, and rows move when
that changes. The evidence is an output's record, the trainer, the job that saved it, and --fused
or --fused-fixed. An option that contradicts the others leaves the order unknown.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import gcd

from stratckpt.checkpoint.outline import Outline
from stratckpt.core import names
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, Problem
from stratckpt.jobs.job import Job
from stratckpt.models import ROW_ORDER_OPTIONS, Model, Weight
from stratckpt.models.adapters import Factor
from stratckpt.options import Reading
from stratckpt.text import some

Ratio = tuple[int, ...]
"""The segments' relative lengths, for rows that are grouped per rank. Empty for a fixed order."""
Cuts = tuple[int, ...]
FIXED: Ratio = ()
_ORDERS_TOPIC, _SHOWN_TOPIC = "fused", "fused_is_shown"

_FIRST_WITH_DEFAULTS = (1, 7)
_LOOKS_FUSED = re.compile(
    r"(^|[._])(qkv|query_key_value|gate_hidden|gate_up|linear_fc1|dense_h_to_4h)($|[._])"
)
_RATIO = re.compile(r"[1-9][0-9]{0,8}(:[1-9][0-9]{0,8})+")
_BY_OPTION = (
    "if its rows are grouped per model-parallel rank, give --fused 'GLOB=RATIO'; for the default "
    "order of MindFormers 1.7 and later, --fused-fixed '*'"
)


@dataclass(frozen=True)
class RowOrder:
    ratio: Ratio | None
    """None where it is unknown."""
    cuts: Cuts = ()
    """How the model-parallel ranks cut the weight. Empty for a whole one."""
    evidence: str = ""
    """What shows the order or, for an unknown one, why it is unknown."""
    hint: str = ""
    """How to settle an unknown order."""
    is_claimed: bool = False
    """Whether it rests on an option alone, now or when an output was written."""

    def __post_init__(self) -> None:
        if max(self.cuts, default=1) == 1:
            object.__setattr__(self, "cuts", ())

    def __str__(self) -> str:
        return "grouped per rank" if self.ratio else "in a fixed order"

    def agrees_with(self, other: "RowOrder") -> bool:
        """Whether both have the same ratio, in whatever terms."""
        return _lowest_terms(self.ratio) == _lowest_terms(other.ratio)


@dataclass(frozen=True)
class RowOrders:
    """The order of each fused parameter. Optimizer state has its parameter's."""

    orders: Mapping[str, RowOrder] = field(default_factory=dict)
    where: object = ""

    @classmethod
    def default(cls, parameters: Iterable[str], model: Model | None) -> "RowOrders":
        """The fixed order, for tensors that a view has just joined."""
        order = RowOrder(FIXED, evidence="stratckpt joined it")
        return cls(dict.fromkeys(fused_among(parameters, model), order))

    @classmethod
    def wanted_by(
        cls, model: Model, cuts: Mapping[str, Cuts], *, has_present_defaults: bool
    ) -> "RowOrders":
        """What a job's model expects of the parameters in `cuts`."""
        return cls(
            {
                name: RowOrder(_ratio_in(model, name, has_present_defaults), cuts[name], "the job")
                for name in fused_among(cuts, model)
            }
        )

    def cut_as(self, cuts: Mapping[str, Cuts]) -> "RowOrders":
        """The orders of a target that has these cuts, and states no order."""
        return RowOrders({name: RowOrder(None, cuts[name]) for name in self.orders if name in cuts})

    def updated(self, other: "RowOrders") -> "RowOrders":
        return replace(self, orders={**self.orders, **other.orders})

    def of(self, name: str) -> RowOrder | None:
        """A tensor's row order. None if it is not fused."""
        return self.orders.get(names.parameter_of(name, self.orders) or name)

    def groups(self, name: str, default: int) -> int:
        """How many groups a fused tensor's rows are in. `default` is the fixed order's number."""
        if not (order := self.of(name)):
            return default
        ranks = order.cuts[0] if order.cuts else 1
        if order.ratio is None and ranks != default:
            unknown = [name for name, one in self.orders.items() if one.ratio is None]
            raise self.doubt(unknown, "fused weights are being taken apart").error()
        return ranks if order.ratio else default

    def doubt(self, unknown: Collection[str], need: str) -> Problem:
        """The refusal for parameters whose order is unknown. `need` says why it matters."""
        first = self.orders[next(iter(unknown))]
        message = f"{need}, and the row order of {patterns_of(unknown)} is unknown"
        return Problem(
            f"{message}: {first.evidence}" if first.evidence else message,
            self.where,
            hint=first.hint or f"give --config, the YAML that saved it; or, {_BY_OPTION}",
            fault=Fault.UNKNOWN_FIT,
        )

    def renamed(self, new: Mapping[str, str]) -> "RowOrders":
        return replace(self, orders={new[n]: one for n, one in self.orders.items() if n in new})

    def keys_for(self, model: Model) -> dict[str, bool]:
        """The keys that make `model` read these orders, in any release that has the keys."""
        keys = {}
        for name, order in self.orders.items():
            weight = model.weight(name)
            words = (weight and weight.grouped_per_rank_when) or ""
            for word in words.split() if order.ratio is not None else ():
                if (key := word.lstrip("!")) in ROW_ORDER_OPTIONS:
                    keys[key] = bool(order.ratio) == (key == word)
        return keys

    def as_json(self) -> dict[str, object]:
        """For a record: known orders by pattern where all its layers agree, and else by name."""
        by_pattern: dict[str, dict[str, Ratio | None]] = {}
        for name, order in self.orders.items():
            by_pattern.setdefault(names.pattern_of(name), {})[name] = order.ratio
        orders = {
            pattern if len(set(ratios.values())) == 1 else name: ":".join(map(str, ratio))
            for pattern, ratios in by_pattern.items()
            for name, ratio in ratios.items()
            if ratio is not None
        }
        is_shown = not any(order.is_claimed for order in self.orders.values())
        return {_ORDERS_TOPIC: orders, _SHOWN_TOPIC: is_shown} if orders else {}


def row_orders(
    outline: Outline, reading: Reading, job: Job | None, model: Model | None
) -> RowOrders:
    """Weigh the evidence for each fused parameter. `model` gives the roles of the names."""
    checkpoint = outline.checkpoint
    parameters = outline.parameters
    if checkpoint:
        parameters = [name for name in checkpoint.names if name not in checkpoint.owners]
    options = _Options.of(reading, checkpoint.names if checkpoint else parameters)
    known = checkpoint.recorded if checkpoint else {}
    record = entry if isinstance(entry := known.get(_ORDERS_TOPIC), dict) else {}
    has_defaults = bool(job and model and saved_with_present_defaults(outline, job, model))

    def shown(name: str, cuts: Cuts) -> RowOrder:
        text = record.get(name, record.get(names.pattern_of(name)))
        if text == "" or _RATIO.fullmatch(str(text)):
            return RowOrder(_parsed(str(text)), cuts, "its record", "", not known.get(_SHOWN_TOPIC))
        if model and model.trainer == "pynative":
            return RowOrder(FIXED, cuts, "the pynative trainer")
        if not (job and model):
            return RowOrder(None, cuts)
        ratio = _ratio_in(model, name, has_defaults)
        if ratio is None:
            return RowOrder(None, cuts, f"{job.path} does not show it", _BY_OPTION)
        if ratio and job.stated.mp > 1 and not outline.has_layouts:
            cause = "the job groups rows per rank, and nothing shows how its shards were merged"
            return RowOrder(None, cuts, cause, "give the run itself, with its shards")
        return RowOrder(ratio, cuts, str(job.path))

    def weighed(name: str) -> RowOrder:
        order, ratio = shown(name, outline.model_cuts(name)), options.ratio_of(name)
        if ratio is not None:
            stated = RowOrder(ratio, order.cuts, "--fused" if ratio else "--fused-fixed", "", True)
            if order.ratio is None or order.agrees_with(stated):
                order = stated if order.ratio is None else order
            else:
                cause = f"{order.evidence} has it {order}, against {stated.evidence}"
                return RowOrder(None, order.cuts, cause, f"leave out {stated.evidence}")
        if order.ratio and checkpoint and checkpoint.row_cuts_are_ambiguous:
            cause = "nothing shows whether the model or the optimizer cut its rows"
            hint = "first reshard --to the job's own strategy, and then from that"
            return RowOrder(None, order.cuts, cause, hint)
        return order

    fused = {*fused_among(parameters, model), *filter(options.ratio_of, parameters)}
    fused |= {name for name in parameters if record.get(names.pattern_of(name))}
    where = checkpoint.path if checkpoint else outline.strategy.path
    return RowOrders({name: weighed(name) for name in sorted(fused)}, where)


def has_present_defaults(job: Job, model: Model) -> bool:
    """Whether a job can only be for a release of MindFormers that has today's row orders.

    Those came with 1.6 for the legacy networks, which also brought `use_legacy`, and with 1.7 for
    MCore's.
    """
    if model.family.is_legacy:
        return job.is_recent or "use_legacy" in job.config.values
    is_new_family = model.family.first_release >= _FIRST_WITH_DEFAULTS
    return is_new_family or job.is_recent or any(key in model.given for key in ROW_ORDER_OPTIONS)


def saved_with_present_defaults(outline: Outline, job: Job, model: Model) -> bool:
    """As `has_present_defaults`, with the evidence of the strategy that the job saved.

    MCore of 1.6 gave its operators cuts. Later releases shard by `Layout`, which leaves none.
    """
    if has_present_defaults(job, model):
        return True
    is_trainers_own = not (outline.checkpoint and outline.checkpoint.recorded)
    has_cuts = any(operator.cuts for operator in outline.strategy.operators())
    shows_it = outline.has_layouts or job.stated.devices == 1
    return not model.family.is_legacy and is_trainers_own and shows_it and not has_cuts


def fused_among(parameters: Iterable[str], model: Model | None) -> list[str]:
    def is_fused(name: str) -> bool:
        weight = model.weight(name) if model else None
        if (factor := Factor.named(name)) and factor.side == "a":
            return False  # An adapter's rows are in its B.
        return weight.groups is not None if weight else bool(_LOOKS_FUSED.search(name))

    return list(filter(is_fused, parameters))


def patterns_of(parameters: Iterable[str]) -> str:
    return some(sorted(set(map(names.pattern_of, parameters))))


@dataclass(frozen=True)
class _Options:
    """--fused and --fused-fixed."""

    globs: list[tuple[str, Ratio]]

    @classmethod
    def of(cls, reading: Reading, known: Collection[str]) -> "_Options":
        globs = [(glob, FIXED) for glob in reading.fused_fixed]
        for option in reading.fused:
            glob, _, ratio = option.rpartition("=")
            if not glob or not _RATIO.fullmatch(ratio):
                raise StratckptError(
                    f"--fused {option!r} is not GLOB=RATIO", hint="as in '*.w_qkv.weight=4:1:1'"
                )
            names.require_match(glob, known, "--fused")
            globs.append((glob, _parsed(ratio)))
        return cls(globs)

    def ratio_of(self, name: str) -> Ratio | None:
        """The ratio that the options give a parameter. None if none names it.

        A bias and an adapter follow their weight.
        """
        if not self.globs:
            return None
        factor = Factor.named(name)
        own = factor.base if factor and factor.side == "b" else re.sub(r"bias$", "weight", name)
        aliases = {name, own}
        found = {r for glob, r in self.globs if any(names.matches(x, [glob]) for x in aliases)}
        if len(found) > 1:
            raise StratckptError(f"{name}: --fused options disagree about it")
        return next(iter(found), None)


def _ratio_in(model: Model, name: str, has_defaults: bool) -> Ratio | None:
    weight: Weight | None = model.weight(name)
    if not weight or not has_defaults:
        return None
    if not model.holds(weight.grouped_per_rank_when):
        return FIXED
    sizes = model.sizes
    return (sizes.heads, sizes.kv_heads, sizes.kv_heads) if len(weight.rows) == 3 else (1, 1)


def _parsed(text: str) -> Ratio:
    return tuple(map(int, filter(None, text.split(":"))))


def _lowest_terms(ratio: Ratio | None) -> Ratio | None:
    return ratio and tuple(part // gcd(*ratio) for part in ratio)
