"""The rows of a family's forward-pass table: what a model computes, beyond its tensors' shapes.

A row reads one value from a job's keys, as MindFormers would, and from config.json, as transformers
would. Two models compute the same if every row has the same value in both. A row also proposes the
keys that give a side some value. Its callers read those back, so a value that a side cannot state
needs no case of its own: it just does not come back.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from stratckpt.errors import StratckptError

Trainer = Literal["graph", "pynative"]
Keys = Mapping[str, Any]
Forward = Mapping[str, Any]
"""Each row's value, by the row's key. A row whose value is not known is absent."""


class JobKeys(NamedTuple):
    """The model keys that a job states, in the usual spelling, and its trainer."""

    stated: Keys
    trainer: Trainer

    def get(self, key: str, default: Any = None) -> Any:
        return value_of(self.stated, key, default)

    def number(self, key: str, default: float) -> float:
        return number_of(self.stated, key, default)


@dataclass(frozen=True)
class Setting:
    """A row that one key decides. Subclasses read several."""

    key: str
    """In the usual spelling. It names the row."""
    default: Any = None
    """What MindFormers computes with, where a job does not state the key."""
    _: KW_ONLY
    hub_key: str = ""
    """config.json's key. Without one, transformers always computes with `hub_default`."""
    hub_default: Any = None
    hub_choices: Sequence[Any] = ()
    """The only values that transformers follows, if it does not follow all."""
    is_read: bool = True
    """Whether MindFormers reads the key. If not, it always computes with `default`."""
    scales: Sequence[str] = ()
    """For a factor: Hugging Face's tensors that can be multiplied by it instead."""

    @property
    def inherited(self) -> Sequence[str]:
        """The keys that it reads and that a job's pretrained_model_dir may give."""
        return [self.key] if self.hub_key == self.key and self.is_read else []

    @property
    def reads(self) -> Sequence[str]:
        """All the keys of a job that it reads."""
        return [self.key]

    def in_job(self, job: JobKeys) -> Any:
        return _typed(job.stated, self.key, self.default) if self.is_read else self.default

    def in_config(self, config: Keys) -> Any:
        return _typed(config, self.hub_key, self.hub_default) if self.hub_key else self.hub_default

    def job_keys(self, wanted: Forward, job: JobKeys) -> Keys:
        """The keys that would give `job` the wanted value. None is the value null."""
        return {self.key: wanted[self.key]}

    def config_keys(self, wanted: Forward, config: Keys) -> Keys:
        """The keys that would give `config` the wanted value. None removes a key."""
        value = wanted[self.key]
        is_followed = self.hub_key and (value in self.hub_choices or not self.hub_choices)
        return {self.hub_key: value} if is_followed else {}

    def is_stated(self, wanted: Forward, job: JobKeys) -> bool:
        """Whether `job` states something contrary to the wanted value."""
        return contradicts(job, self.job_keys(wanted, job))


def carried(key: str, default: Any, hub_default: Any = None) -> Setting:
    """A key that both sides read, under one name."""
    hub_default = default if hub_default is None else hub_default
    return Setting(key, default, hub_key=key, hub_default=hub_default)


def fixed(**values: Any) -> list[Setting]:
    """Keys of a job for which config.json has no counterpart, with their default values."""
    return [Setting(key, value, hub_default=value) for key, value in values.items()]


def contradicts(job: JobKeys, keys: Keys) -> bool:
    """Whether `job` gives any of `keys` another value."""
    return any(job.get(key) is not None and not same(job.get(key), v) for key, v in keys.items())


def same(a: Any, b: Any) -> bool:
    """Whether two values are equal, to the precision of float32.

    >>> same({"factor": 4}, {"factor": 4.0000001}), same(1e-5, 1e-6)
    (True, False)
    """
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        with suppress(OverflowError):
            return math.isclose(a, b, rel_tol=1e-7)
    return bool(a == b)


def described(value: Any) -> str:
    """A row's value, for a message.

    >>> described(1e6), described(None), described({"rope_type": "yarn", "factor": 4.0})
    ('1000000', 'none', '(rope_type yarn, factor 4)')
    """
    if isinstance(value, Mapping):
        return f"({', '.join(f'{key} {described(one)}' for key, one in value.items())})"
    return "none" if value is None else f"{value:.9g}" if type(value) is float else f"{value!s:.80}"


def value_of(keys: Keys, key: str, default: Any = None) -> Any:
    """The value of a key. YAML reads Python's None as a string, and both mean the default."""
    return default if keys.get(key) in (None, "None") else keys[key]


def number_of(keys: Keys, key: str, default: float | None = None) -> float:
    """The value of a key that is a number. YAML reads `1e-6` as a string."""
    value = value_of(keys, key, default)
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= (number := float(value)) < math.inf:
            return number
    raise StratckptError(f"the model's {key} is {value!r:.40}; expected a number, 0 or more")


def count_of(keys: Keys, key: str, default: int | None = None) -> int:
    if not (number := number_of(keys, key, default)).is_integer():
        raise StratckptError(f"the model's {key} is {number}; expected a whole number")
    return int(number)


def _typed(keys: Keys, key: str, default: Any) -> Any:
    """The value of a key, in the type of its default. transformers refuses any other."""
    if isinstance(default, bool):
        return bool(keys.get(key, default))  # Both libraries take null for false.
    if isinstance(default, int):
        return count_of(keys, key, default)
    if isinstance(default, float):
        return number_of(keys, key, default)
    value = value_of(keys, key, default)
    return value if value is None or isinstance(value, int | float) else str(value)
