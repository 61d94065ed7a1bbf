"""A job's YAML merged into its bases, as MindFormers does it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.jobs.yaml_values import JobError, same, spelled, value_at
from stratckpt.storage.location import Location, locate

if TYPE_CHECKING:
    from stratckpt.jobs.yaml_text import YamlText

BASES = "base_config"
_MAX_FILES = 32
_MAX_QUOTED = 60


@dataclass(frozen=True)
class Config:
    """Keys are dotted, as in `parallel_config.data_parallel`."""

    own: "YamlText"
    bases: tuple["Config", ...] = ()

    @classmethod
    def read(cls, path: Location, opened: list[Location] | None = None) -> "Config":
        from stratckpt.jobs.yaml_text import YamlText

        opened = [] if opened is None else opened
        opened.append(path)
        alone = cls(YamlText.read(path))
        listed = alone.own.values.get(BASES, [])
        bases = []
        for name in listed if isinstance(listed, list) else [listed]:
            if not isinstance(name, str):
                raise alone.bad_value(BASES, "a path, or a list of paths")
            base = locate(name) if name.startswith("/") else path.parent / name
            if not base.is_file():
                raise JobError(alone.problem(BASES, f"there is no file {base}"))
            if len(opened) >= _MAX_FILES:
                message = f"the bases form a loop, or are past the limit of {_MAX_FILES} files"
                raise JobError(alone.problem(BASES, message))
            bases.append(cls.read(base, opened))
        return cls(alone.own, tuple(bases))

    @property
    def path(self) -> Location:
        return self.own.path

    @cached_property
    def values(self) -> dict[Any, Any]:
        # Among bases, a later one replaces whole sections.
        inherited = {key: value for base in self.bases for key, value in base.values.items()}
        return _merged(inherited, self.own.values)

    def get(self, key: str, default: Any = None) -> Any:
        value = value_at(self.values, key.split("."))
        return default if value is None else value

    def count(self, key: str, default: int = 1, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value < 2**31:
            raise self.bad_value(key, f"a whole number of at least {least}")
        return value

    def switch(self, key: str, *, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.bad_value(key, "True or False")
        return bool(value)

    def section(self, key: str) -> dict[Any, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.bad_value(key, "keys with values")
        return value

    def problem(
        self, key: str, message: str, hint: str = "", actual: object = None, expected: object = None
    ) -> Problem:
        """At the line that sets `key`, or else at the nearest section around it."""
        _, line, path = self._place(key.split("."))
        return Problem(message, path, key, actual, expected, hint, line=line or 1)

    def bad_value(self, key: str, expected: str) -> JobError:
        found = spelled(self.get(key))
        found = found if len(found) <= _MAX_QUOTED else f"{found[:_MAX_QUOTED]}…"
        return JobError(self.problem(key, f"it is {found}; expected {expected}"))

    def edited(self, changes: Mapping[str, object]) -> str:
        """The file's text with these values, and with bases that are found from anywhere."""
        wanted = dict(changes)
        if self.bases:
            paths = [str(base.path.resolve()) for base in self.bases]
            wanted[BASES] = paths if isinstance(self.get(BASES), list) else paths[0]
        config = self
        for _ in range(3):  # Changing an anchored value changes its aliases, which may be wanted.
            before = config
            for key, value in wanted.items():
                if not same(config.get(key), value):
                    config = Config(config.own.with_value(key.split("."), value), self.bases)
            if config is before:
                return config.own.text
        raise StratckptError(
            "its aliases tie together keys that need different values",
            where=self.path,
            hint="write the parallel settings out, without aliases",
        )

    def _place(self, steps: list[str]) -> tuple[int, int | None, Location]:
        places = [(*self.own.line_of(steps), self.path)]
        places += [base._place(steps) for base in self.bases if steps[0] in base.values][-1:]
        return max(places, key=lambda place: place[0])


def _merged(base: object, own: dict[Any, Any]) -> dict[Any, Any]:
    merged = dict(base) if isinstance(base, dict) else {}
    for key, value in own.items():
        is_shared = isinstance(value, dict) and key in merged
        merged[key] = _merged(merged[key], value) if is_shared else value
    return merged
