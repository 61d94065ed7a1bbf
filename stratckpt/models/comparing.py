"""How one model computes differently from another, and the keys of a job that would mend it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from stratckpt.models.config_json import sizes_of
from stratckpt.models.forward import JobKeys, Keys, Setting, described, same
from stratckpt.models.model import Model


@dataclass(frozen=True)
class Difference:
    key: str
    """As the job spells it."""
    found: object
    """What the job computes with."""
    wanted: object
    is_stated: bool
    """Whether the job states it, or cannot be mended. If not, it only lacks `keys`."""
    keys: Keys
    """The keys that mend the job, if any can. None is the value null."""

    def __str__(self) -> str:
        return f"{self.key} {described(self.found)}, not {described(self.wanted)}"


def differences(job: Model, trained: Model) -> list[Difference]:
    """What `job` computes otherwise, that no tensor shows. An unknown value is no difference."""
    ours, theirs = job.forward, trained.forward
    known = (row for row in job.family.forward if row.key in ours and row.key in theirs)
    return _mended(job, trained, [row for row in known if not same(ours[row.key], theirs[row.key])])


def mending_keys(found: Iterable[Difference]) -> dict[str, Any]:
    """All the keys that would mend these differences."""
    return {key: value for one in found for key, value in one.keys.items()}


def keys_to_import(job: Model, model: Model) -> dict[str, Any]:
    """The keys that `job` lacks to be the `model` of a config.json. No stated key is overruled.

    If the job's pretrained_model_dir is not here, they are all the keys that it might give.
    """
    family = job.family
    ours = sizes_of(job) if job.has_default_sizes else {}
    sizes = {
        key: value
        for key, value in sizes_of(model).items()
        if key in family.defaults and key not in {*job.given, *family.job.ignored}
        if key not in ours or ours[key] != value
    }
    sized = job.with_keys(sizes)
    unknown = [r for r in family.forward if r.key in model.forward and r.key not in sized.forward]
    found = (*_mended(sized, model, unknown), *differences(sized, model))
    lacking = mending_keys(one for one in found if not one.is_stated)
    whole = replace(sized.with_keys(lacking), has_default_sizes=True)
    return family.job.spelt(sizes) | lacking | whole.repairs


def _mended(job: Model, trained: Model, rows: list[Setting]) -> list[Difference]:
    """Propose keys for each of `rows`, and keep those that the job then reads back."""
    stated, wanted, spelling = JobKeys(job.given, job.trainer), trained.forward, job.family.job
    proposed = {row.key: row.job_keys(wanted, stated) for row in rows}
    all_keys = {key: value for keys in proposed.values() for key, value in keys.items()}
    mended = JobKeys({**job.given, **all_keys}, job.trainer)

    def is_needed(key: str, value: object) -> bool:
        if key in job.given:
            return not same(job.given[key], value)
        return value is not None or not job.has_default_sizes

    def difference(row: Setting) -> Difference:
        [name], keys = spelling.spelt({row.key: None}), proposed[row.key]
        works = same(row.in_job(mended), wanted[row.key])
        needed = {key: value for key, value in keys.items() if works and is_needed(key, value)}
        is_stated = not needed or row.is_stated(wanted, stated)
        found = job.forward.get(row.key)
        return Difference(name, found, wanted[row.key], is_stated, spelling.spelt(needed))

    return list(map(difference, rows))
