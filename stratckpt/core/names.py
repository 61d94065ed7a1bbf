"""What a tensor's name says about it."""

import re
from collections.abc import Container, Iterable, Set
from fnmatch import fnmatchcase

from stratckpt.errors import StratckptError

ACCUMULATOR = "accu_grads"
_STATE_PREFIXES = frozenset(
    f"""{ACCUMULATOR} accum accum_update adam_m adam_v ax_ exp_avg exp_avg_sq lamb_m lamb_v linear
    main_param max_exp_avg_sq mean_grad mean_square moment moment1 moment2 moments muon_m prev stat
    step_size vhat""".split()
)
# CAME joins with an underscore, and its row and column factors have shapes of their own.
_CAME_STATE = re.compile(r"exp_avg_(?:(?:sq|insta)_(?:row_|col_)?)?(.+)")
_PER_RANK = re.compile(
    r"(^|\.)(moving_mean|moving_variance|running_mean|running_var|num_batches_tracked)$"
    r"|(^|[._])(random_op|random_state|rng_state|seed|generator_(state|step|offset))([._0-9]*)$"
    r"|(^|\.)(default|tensor_parallel|expert_parallel|data_parallel)_generator$"
    r"|(^|\.)(global_)?tokens_per_expert$"
)
_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


def parameter_of(name: str, known: Container[str]) -> str | None:
    """The parameter among `known` whose optimizer state, of the same shape, `name` is.

    >>> parameter_of("adam_m.head.weight", {"head.weight"})
    'head.weight'
    >>> parameter_of("optimizer.moment1.fc.bias", {"optimizer.fc.bias"})
    'optimizer.fc.bias'
    >>> parameter_of("linear.weight", {"linear.weight"}) is None
    True
    """
    first, _, rest = name.partition(".")
    if _is_state_prefix(first):
        return rest if rest in known else None
    second, _, rest = rest.partition(".")
    if first == "optimizer" and _is_state_prefix(second):
        return next((n for n in (f"{first}.{rest}", rest) if n in known), None)
    return None


def owners_among(known: Set[str]) -> dict[str, str]:
    """For each name of optimizer state, its parameter."""
    return {name: owner for name in known if (owner := parameter_of(name, known))}


def is_optimizer_state(name: str, known: Container[str]) -> bool:
    first, _, rest = name.partition(".")
    if is_accumulator(name) or (_is_state_prefix(first) and rest.startswith("placeholder.")):
        return True
    came = _CAME_STATE.fullmatch(name)
    return parameter_of(name, known) is not None or (came is not None and came[1] in known)


def is_accumulator(name: str) -> bool:
    return name.startswith(f"{ACCUMULATOR}.")


def is_per_rank(name: str) -> bool:
    """Whether replicas differ by nature: accumulators, running statistics and random state."""
    return is_accumulator(name) or _PER_RANK.search(name) is not None


def split_layer(name: str) -> tuple[str, int, str] | None:
    """The text before a name's layer number, the number, and the text after it.

    >>> split_layer("model.layers.12.experts.3.w1")
    ('model.layers.', 12, '.experts.3.w1')
    """
    found = _NUMBER.search(name)
    return (name[: found.start()], int(found[0]), name[found.end() :]) if found else None


def pattern_of(name: str) -> str:
    """What the same tensor of every layer has in common.

    >>> pattern_of("layers.12.wq")
    'layers.*.wq'
    """
    return _NUMBER.sub("*", name)


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def selects(glob: str, name: str, known: Container[str]) -> bool:
    """Whether `glob` matches a tensor, or the parameter whose optimizer state it is."""
    return matches(name, [glob]) or matches(parameter_of(name, known) or name, [glob])


def require_match(glob: str, known: Iterable[str], option: str) -> None:
    known = list(known)
    if not any(matches(name, [glob]) for name in known):
        similar = [name for name in known if glob.strip("*") in name] or known
        raise StratckptError(
            f"{option} {glob!r} matches no tensor",
            hint=f"it must match a whole name, such as {min(similar, key=len)}" if similar else "",
        )


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts layer 9 before layer 10."""
    return [(text, int(n or -1)) for text, n in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]


def _is_state_prefix(word: str) -> bool:
    return word in _STATE_PREFIXES or word.startswith("pma_weight_")
