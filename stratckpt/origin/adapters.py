"""The LoRA adapters that a checkpoint holds, and whether a job would take them up.

Tensors show the rank and the adapted weights, but not alpha. That comes from the job, a pynative
manifest or an output's record. A graph job's adapter_config.json truncates it, and each launch
overwrites that file, so it is only a cross-check.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.names import natural_order
from stratckpt.errors import StratckptError
from stratckpt.findings import FormatError, Problem
from stratckpt.jobs.adapters import BASE_PATH, DEFAULT_ALPHA, SECTIONS
from stratckpt.jobs.job import Job
from stratckpt.models import Model
from stratckpt.models.adapters import Factor, Lora, Naming
from stratckpt.risks import Risk
from stratckpt.storage.documents import parse_json, read_document
from stratckpt.storage.location import Location
from stratckpt.text import counted, some

RECORD_TOPIC = "adapters"
CONFIG = "adapter_config.json"
MANIFEST = "mindformers_adapter_config.json"
_BELOW_OUTPUT = re.compile(r"checkpoint(_trainable|_network)?|rank_[0-9]+|iteration_[0-9]+")


class Alpha(NamedTuple):
    """What one source says that alpha is."""

    value: float
    source: str
    is_truncated: bool = False

    def allows(self, value: float) -> bool:
        return self.value == value or (self.is_truncated and self.value == int(value))


@dataclass(frozen=True)
class Adapters:
    naming: Naming
    bases: frozenset[str]
    """The weights that they adapt."""
    rank: int | None
    """None where no adapter is in view."""
    is_alone: bool
    """Whether the save lacks those weights, as one of trainable tensors does."""
    where: Location
    alphas: tuple[Alpha, ...] = ()
    """The most trusted first."""
    settings: Lora | None = None
    """As the job that saved them states them."""
    graph_config: Mapping[str, Any] = field(default_factory=dict)
    """The run's adapter_config.json."""
    has_manifest: bool = False

    @property
    def alpha(self) -> float | None:
        """The adapters' alpha. None where it is unknown, or its sources disagree."""
        exact = next((one.value for one in self.alphas if not one.is_truncated), None)
        return exact if exact and all(one.allows(exact) for one in self.alphas) else None

    def require_alpha(self, stated: float | None, accepted: Collection[Risk]) -> float:
        """The adapters' alpha, or an error if it is not settled. `stated` is --lora-alpha."""
        return settled_alpha(self.alphas, stated, self.where, accepted)

    def as_json(self) -> dict[str, Any]:
        return {"alpha": self.alpha} if self.alpha else {}

    @property
    def documents(self) -> dict[str, bytes]:
        """What goes with them to an output. MindFormers' merge script reads its alpha here."""
        if not self.graph_config:
            return {}
        exact = {"lora_alpha": plain_number(self.alpha)} if self.alpha else {}
        return {CONFIG: json.dumps({**self.graph_config, **exact}, indent=2).encode()}


def adapters_of(checkpoint: Checkpoint, job: Job | None) -> Adapters | None:
    """Work them out from the tensors, the job that saved them and the files beside them."""
    held = [name for name in (*checkpoint.tensors, *checkpoint.unseen) if "lora_" in name]
    factors = {n: one for n in held if n not in checkpoint.owners and (one := Factor.named(n))}
    if not factors:
        return None
    shapes = (
        (one, checkpoint.tensors[n].shape) for n, one in factors.items() if n in checkpoint.tensors
    )
    rank = next((one.rank_in(shape) for one, shape in shapes if len(shape) > 1), None)
    naming, settings = next(iter(factors.values())).naming, job.lora if job else None
    alphas = [Alpha(settings.alpha, str(job.path))] if job and settings and settings.alpha else []
    manifest = next((path for path in checkpoint.side_files if path.name == MANIFEST), None)
    if manifest:  # The pynative trainer gives its layers int(lora_alpha).
        section = read_object(manifest).get("lora_config")
        stated = section.get("lora_alpha", DEFAULT_ALPHA) if isinstance(section, dict) else None
        alphas.append(Alpha(int(alpha_from(stated, manifest)), str(manifest)))
    recorded = checkpoint.recorded.get(RECORD_TOPIC)
    if isinstance(recorded, dict) and "alpha" in recorded:
        alphas.append(Alpha(alpha_from(recorded["alpha"], checkpoint.path), "its record"))
    path = None if naming is Naming.PYNATIVE else _graph_config(checkpoint.path)
    config = read_object(path) if path else {}
    if path and config.get("lora_alpha"):  # It has 0 where the job left alpha at its default.
        alphas.append(Alpha(alpha_from(config["lora_alpha"], path), str(path), is_truncated=True))
    bases = frozenset(one.base for one in factors.values())
    is_alone = not any(base in checkpoint.tensors or base in checkpoint.unseen for base in bases)
    facts = naming, bases, rank, is_alone, checkpoint.path
    return Adapters(*facts, tuple(alphas), settings, config, manifest is not None)


def adapter_misfits(
    adapters: Adapters | None, job: Job, model: Model | None, *, resumes: bool
) -> Iterator[tuple[Risk, Problem]]:
    """The ways in which `job` would not train the same adapters on the same base.

    `model` is the job's. A base without adapters fits a job that starts fresh ones.
    """
    wanted, section = job.lora, SECTIONS[job.trainer]

    def other(key: str, message: str, hint: str) -> tuple[Risk, Problem]:
        return Risk.OTHER_ADAPTERS, job.config.problem(key, message, hint)

    if not adapters:
        if wanted and resumes:
            message = "the job has LoRA adapters, and would resume from a save that has none"
            yield other(section, message, "to start fine-tuning from it, give --no-optimizer")
        return
    if adapters.is_alone and not (adapters.has_manifest and job.config.get(BASE_PATH)):
        yield Risk.MISSING_WEIGHTS, lone_adapters(adapters, "the job would train on a random base")
    if not wanted:
        message = "the source has LoRA adapters, which the job would leave out"
        yield other(section, message, "give --merge-lora")
        return
    if wanted.naming is not adapters.naming:
        message = (
            "the source's LoRA adapters are another trainer's, and the job would not load them"
        )
        yield other(section, message, "give --merge-lora, to start fresh ones on the merged model")
        return
    if adapters.rank not in (None, wanted.rank):
        message = f"the job's adapters have rank {wanted.rank}, and the source's {adapters.rank}"
        yield other(f"{section}.lora_rank", message, f"set lora_rank: {adapters.rank}")
    if odd := next((x for x in adapters.alphas if not x.allows(wanted.alpha or 0)), None):
        message = f"the job's lora_alpha is {wanted.alpha:g}, and {odd.source} has {odd.value:g}"
        yield other(f"{section}.lora_alpha", message, f"set lora_alpha: {odd.value:g}")
    if parameters := model and model.parameters():
        targeted = {one.base for one in map(Factor.named, parameters) if one}
        for names, text in (
            (targeted - adapters.bases, "adapts {}, which the source does not"),
            (adapters.bases - targeted, "does not adapt {}, which the source does"),
        ):
            if names:
                listed = some(sorted(names, key=natural_order), 2)
                message = f"the job {text.format(counted(len(names), 'weight'))}: {listed}"
                yield other(f"{section}.target_modules", message, "set it as it was in training")


def lone_adapters(adapters: Adapters, consequence: str) -> Problem:
    return Problem(
        f"this save has LoRA adapters and not their base, so {consequence}",
        adapters.where,
        hint=f"give a full save; or merge them, with `reshard BASE --adapter {adapters.where}`",
    )


def settled_alpha(
    alphas: Collection[Alpha], stated: float | None, where: Location, accepted: Collection[Risk]
) -> float:
    """The most trusted alpha, which every other source must bear out."""
    everyone = [*([Alpha(stated, "--lora-alpha")] if stated else []), *alphas]
    if not (first := next((one for one in everyone if not one.is_truncated), None)):
        cut = "".join(
            f" ({one.source} has {one.value:g}, but drops any fraction)" for one in alphas
        )
        raise StratckptError(
            f"nothing gives the adapters' alpha{cut}",
            where=where,
            hint="give --config, the YAML that trained them; or --lora-alpha X",
        )
    if odd := next((one for one in everyone if not one.allows(first.value)), None):
        message = f"alpha is {first.value:g} by {first.source}, but {odd.value:g} by {odd.source}"
        hint = "leave out --lora-alpha" if stated and not odd.is_truncated else "check both"
        Risk.OTHER_ADAPTERS.refuse(Problem(message, where, hint=hint), accepted)
    return first.value


def alpha_from(value: object, where: Location) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < 1e30:
        raise FormatError(f"lora_alpha is {value!r:.40}; expected a positive number", where=where)
    return float(value)


def plain_number(value: float) -> float:
    """12 for 12.0, which is how configs spell it."""
    return int(value) if value == int(value) else value


def read_object(path: Location) -> dict[str, Any]:
    document = parse_json(read_document(path), path)
    if not isinstance(document, dict):
        raise FormatError("expected a JSON object", where=path)
    return document


def _graph_config(path: Location) -> Location | None:
    """A graph job writes it in its output folder, above `checkpoint/rank_N`."""
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    while not (folder / CONFIG).is_file():
        if not _BELOW_OUTPUT.fullmatch(folder.name):
            return None
        folder = folder.parent
    return folder / CONFIG
