"""Choosing, renaming and casting a checkpoint's tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from stratckpt.checkpoint.counters import COUNTERS
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core import names
from stratckpt.errors import StratckptError
from stratckpt.models import Model
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.options import Edits
from stratckpt.strategy.files import Operator
from stratckpt.strategy.model import Strategy
from stratckpt.views import building
from stratckpt.views.hub import SCALE_SUFFIX
from stratckpt.weights.dtypes import BY_CODE

_DTYPES = {"bfloat16": BY_CODE["BF16"], "float16": BY_CODE["F16"], "float32": BY_CODE["F32"]}
_CASTABLE = ("F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2")
_ALWAYS_FLOAT32 = ("e_score_correction_bias", "expert_bias", "expert_load", "inv_freq")


def parameter_names(source: Checkpoint) -> list[str]:
    """The model's own tensors: not optimizer state, counters, or an optimizer's scalars."""
    trained, known = set(source.owners.values()), source.names
    if has_huggingface_names(known):  # DeepSeek-V4 has a weight that looks like such a scalar.
        trained.update(known)

    def is_parameter(name: str) -> bool:
        tensor = source.tensors.get(name)
        is_lone = tensor is not None and tensor.nbytes == tensor.dtype.size and name not in trained
        if name in COUNTERS or (is_lone and ("." not in name or name.startswith("optimizer."))):
            return False
        return name not in source.owners and not names.is_optimizer_state(name, known)

    return list(filter(is_parameter, dict.fromkeys([*source.tensors, *source.unseen])))


def new_names(source: Checkpoint, edits: Edits) -> dict[str, str]:
    """For each tensor that is kept, its name afterwards. Raises where two would meet."""
    parameters = set(parameter_names(source))
    everything = sorted(source.names)
    for option, globs in (("--include", edits.include), ("--exclude", edits.exclude)):
        for glob in globs:
            names.require_match(glob, everything, option)

    def leader(name: str) -> str:
        """The parameter that a tensor follows, as optimizer state and FP8 scales do."""
        scaled = name.removesuffix(SCALE_SUFFIX)
        return scaled if scaled != name and scaled in parameters else source.parameter_of(name)

    def is_kept(name: str) -> bool:
        def is_in(globs: Sequence[str]) -> bool:
            return names.matches(name, globs) or names.matches(leader(name), globs)

        is_counter = name in source.tensors and leader(name) not in parameters
        is_included = not edits.include or is_counter or is_in(edits.include)
        return is_included and not is_in(edits.exclude)

    kept = list(filter(is_kept, everything))
    leaders = {name: name for name in map(leader, kept) if name in parameters}
    if not leaders:
        raise StratckptError("no parameter is left", hint="check --include and --exclude")
    for rule in edits.rename:
        leaders = _renamed(leaders, rule)
    result: dict[str, str] = {}
    for name in kept:
        before, found, after = name.rpartition(leader(name))
        new = before + leaders.get(found, found) + after
        if (other := result.setdefault(new, name)) != name:
            raise StratckptError(f"{other} and {name} would both be named {new}")
    return {old: new for new, old in result.items()}


def with_names(source: Checkpoint, new: Mapping[str, str]) -> Checkpoint:
    """`source` with only the tensors in `new`, under their names there. The strategy follows."""
    kept = ((new[name], tensor) for name, tensor in source.tensors.items() if name in new)
    return replace(
        source,
        tensors={name: building.renamed(tensor, name) for name, tensor in kept},
        unseen={new[name]: ranks for name, ranks in source.unseen.items() if name in new},
        strategy=source.strategy and _strategy_with_names(source.strategy, new),
    )


def cast(source: Checkpoint, dtype: str, model: Model | None) -> Checkpoint:
    """Cast the floating-point weights, except those that the model keeps in float32."""
    tensors = dict(source.tensors)
    if scales := [name for name in tensors if name.endswith(SCALE_SUFFIX)]:
        raise StratckptError(
            f"its FP8 weights mean nothing without their scales, such as {scales[0]}",
            where=source.path,
            hint="--names mindformers or --as huggingface dequantizes them",
        )

    def stays_float32(name: str) -> bool:
        weight = model.weight(name) if model else None
        is_kept = bool(model and weight and model.keeps_float32(weight))
        return is_kept or name.endswith(_ALWAYS_FLOAT32) or names.is_per_rank(name)

    for name in tensors.keys() & parameter_names(source):
        code = tensors[name].dtype.code
        if code in _CASTABLE and not (code == "F32" and stays_float32(name)):
            tensors[name] = building.cast(tensors[name], _DTYPES[dtype])
    return replace(source, tensors=tensors)


def _renamed(current: Mapping[str, str], rule: str) -> dict[str, str]:
    pattern, equals, replacement = rule.rpartition("=")
    if not equals or not pattern:
        raise StratckptError(
            f"--rename {rule!r} is not REGEX=REPLACEMENT", hint=r"as in '^backbone\.=model.'"
        )
    try:
        regex = re.compile(pattern)
        result = {old: regex.sub(replacement, name) for old, name in current.items()}
    except (re.error, IndexError, OverflowError) as error:
        raise StratckptError(f"--rename {rule!r}: {error}") from None
    if not any(map(regex.search, current.values())):
        raise StratckptError(f"--rename {rule!r} matches no parameter")
    if nameless := [old for old, name in result.items() if not name]:
        raise StratckptError(f"--rename {rule!r} leaves {nameless[0]} without a name")
    return result


def _strategy_with_names(strategy: Strategy, new: Mapping[str, str]) -> Strategy:
    def operator_name(name: str) -> str | None:
        parameter = Operator(name, 0, ()).parameter
        if parameter not in strategy.parameters:
            return name
        return name.removesuffix(parameter) + new[parameter] if parameter in new else None

    stages = {
        number: replace(
            stage,
            parameters={new[n]: spec for n, spec in stage.parameters.items() if n in new},
            operators={m: cuts for n, cuts in stage.operators.items() if (m := operator_name(n))},
        )
        for number, stage in strategy.stages.items()
    }
    return replace(strategy, stages=stages)
