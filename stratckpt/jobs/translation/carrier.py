"""Reading one job's keys into another's, and finding those that nothing carried over."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from stratckpt.findings import Problem
from stratckpt.jobs.job import Job
from stratckpt.jobs.yaml_values import spelled, value_at

CALLBACKS = "callbacks"


class Carrier:
    """The keys of a job, and those written so far for the other trainer.

    Keys are dotted. A callback's go by its type, as in `callbacks.CheckpointMonitor.prefix`.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.written: dict[str, Any] = {}
        self.losses: list[Problem] = []
        """Each way in which the new job would train differently."""
        self.remarks: list[str] = []
        self._values = {**job.config.values, CALLBACKS: _callbacks_by_type(job)}
        self._taken: set[str] = set()

    def peek(self, key: str, default: Any = None) -> Any:
        value = value_at(self._values, tuple(key.split(".")))
        return default if value is None else value

    def take(self, key: str, default: Any = None) -> Any:
        """The value of a key, which then counts as carried over, with all the keys under it."""
        self._taken.add(key)
        return self.peek(key, default)

    def take_section(self, key: str) -> dict[Any, Any]:
        self._taken.add(key)
        return dict(self.job.config.section(key))

    def put(self, key: str, value: Any) -> None:
        """Write a key of the new job, unless its value is None."""
        *sections, name = key.split(".")
        if value is not None:
            section = self.written
            for step in sections:
                section = section.setdefault(step, {})
            section[name] = value

    def lose(self, key: str, reason: str, hint: str = "") -> None:
        self.losses.append(self.job.config.problem(key, reason, hint))

    def lose_key(self, key: str, value: object) -> None:
        """Note a key for which the other trainer has nothing."""
        shown = "" if isinstance(value, dict) else f" (it is {spelled(value):.40})"
        self.lose(key, f"the other trainer has no counterpart for it{shown}")

    def lose_the_rest(self, harmless: list[str], usual: Mapping[str, object]) -> None:
        """Note each key that was not taken, but for those that are harmless, usual or off."""

        def left(section: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
            for name, value in section.items():
                key = f"{prefix}{name}"
                if key in self._taken or any(fnmatchcase(key, glob) for glob in harmless):
                    continue
                known = (*self._taken, *harmless, *usual)
                if isinstance(value, dict) and any(k.startswith(f"{key}.") for k in known):
                    yield from left(value, f"{key}.")
                elif value is not None and (value != usual[key] if key in usual else value):
                    yield key, value

        for key, value in left(self._values, ""):
            self.lose_key(key, value)


def _callbacks_by_type(job: Job) -> dict[str, Any]:
    listed = job.config.get(CALLBACKS, [])
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise job.config.bad_value(CALLBACKS, "a list of callbacks, each with a type")
    return {str(item.get("type")): item for item in listed}
