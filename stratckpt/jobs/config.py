"""A job's YAML merged into its bases, as MindFormers does it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from stratckpt.findings import Problem
from stratckpt.jobs.yaml_values import JobError, Steps, same, spelled, value_at, with_value
from stratckpt.storage.location import Location, locate

if TYPE_CHECKING:
    from stratckpt.jobs.yaml_text import YamlText

BASES = "base_config"
_MAX_FILES = 32
_MAX_QUOTED = 60


@dataclass(frozen=True)
class Config:
    """The values of a job. Keys are dotted, as in `parallel_config.data_parallel`."""

    own: "YamlText"
    bases: tuple["Config", ...] = ()
    changed: dict[Any, Any] | None = None
    """The file's own values, where they are no longer those of its text."""

    @classmethod
    def read(cls, path: Location, opened: list[Location] | None = None) -> "Config":
        from stratckpt.jobs.yaml_text import YamlText

        return cls.of_text(YamlText.read(path), opened)

    @classmethod
    def of_text(cls, own: "YamlText", opened: list[Location] | None = None) -> "Config":
        path, opened = own.path, [] if opened is None else opened
        opened.append(path)
        alone = cls(own)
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
        return _merged(inherited, self._own_values) if inherited else self._own_values

    def get(self, key: str, default: Any = None) -> Any:
        value = value_at(self.values, _steps(key))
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
        """A problem at the line that sets `key`, or else at the nearest section around it."""
        _, line, path = self._place(_steps(key))
        return Problem(message, path, key, actual, expected, hint, line=line or 1)

    def bad_value(self, key: str, expected: str) -> JobError:
        found = spelled(self.get(key))
        found = found if len(found) <= _MAX_QUOTED else f"{found[:_MAX_QUOTED]}…"
        return JobError(self.problem(key, f"it is {found}; expected {expected}"))

    def with_keys(
        self, changes: Mapping[str, object], follows: Callable[[Steps], bool] = lambda _: True
    ) -> "Config":
        """This config with these values. Their aliases get them too, wherever `follows` holds."""
        wanted = {_steps(key): value for key, value in changes.items()}
        values = self._own_values
        for steps, value in wanted.items():
            # Null clears a key, but in the model's section it also overrules config.json.
            is_stated = value is not None or steps[0] != "model" or steps[-1] in self._holder(steps)
            if same(old := value_at(self.values, steps), value) and is_stated:
                continue
            values = with_value(values, steps, value)
            for alias in self.own.aliases_of(steps):
                if alias not in wanted and follows(alias) and same(value_at(values, alias), old):
                    values = with_value(values, alias, value)
        return self if values is self._own_values else replace(self, changed=values)

    @cached_property
    def text(self) -> str:
        """The file's text with its changed values, and with bases that are found from anywhere."""
        from stratckpt.jobs.yaml_editing import with_values

        values = self._own_values
        if self.bases:
            paths = [str(base.path.resolve()) for base in self.bases]
            values = values | {BASES: paths if isinstance(values[BASES], list) else paths[0]}
        return with_values(self.own, values)

    @property
    def _own_values(self) -> dict[Any, Any]:
        return self.own.values if self.changed is None else self.changed

    def _holder(self, steps: Steps) -> dict[Any, Any]:
        holder = value_at(self.values, steps[:-1])
        return holder if isinstance(holder, dict) else {}

    def _place(self, steps: Steps) -> tuple[int, int | None, Location]:
        places = [(*self.own.line_of(steps), self.path)]
        places += [base._place(steps) for base in self.bases if steps[0] in base.values][-1:]
        return max(places, key=lambda place: place[0])


@lru_cache(maxsize=1024)
def _steps(key: str) -> Steps:
    return tuple(key.split("."))


def _merged(base: object, own: dict[Any, Any]) -> dict[Any, Any]:
    merged = dict(base) if isinstance(base, dict) else {}
    for key, value in own.items():
        is_shared = isinstance(value, dict) and key in merged
        merged[key] = _merged(merged[key], value) if is_shared else value
    return merged
