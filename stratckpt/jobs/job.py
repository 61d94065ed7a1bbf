"""A launch of MindFormers, as its YAML describes it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any

from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.jobs import keys
from stratckpt.jobs.config import Config
from stratckpt.jobs.constraints import Counts
from stratckpt.jobs.parallelism import Parallelism, StagingError
from stratckpt.jobs.yaml_values import JobError
from stratckpt.models import Model, Trainer
from stratckpt.models.huggingface import CONFIG
from stratckpt.models.sizes import Sizes, usual_keys
from stratckpt.options import YAML_SUFFIXES, StrPath
from stratckpt.results import FormName
from stratckpt.storage.documents import parse_json, read_document
from stratckpt.storage.location import Location, locate


def is_job(path: Location) -> bool:
    return path.suffix in YAML_SUFFIXES and not path.is_dir()


@dataclass(frozen=True, eq=False)
class Job:
    config: Config
    trainer: Trainer

    @classmethod
    def read(cls, path: Location) -> "Job":
        config = Config.read(path)
        if not (trainer := keys.read_trainer(config)):
            message = "not a MindFormers job: it has no parallel_config, parallelism or model"
            raise JobError(Problem(message, path, line=1))
        return cls(config, trainer)

    @property
    def path(self) -> Location:
        return self.config.path

    @property
    def form(self) -> FormName | None:
        return keys.read_form(self.config, self.trainer)

    @property
    def trains(self) -> bool:
        return self.config.get(keys.RUN_MODE) not in ("predict", "eval")

    @property
    def is_recent(self) -> bool:
        return keys.is_recent(self.config, self.trainer)

    @property
    def fewest_devices(self) -> int:
        """For a pynative job, which does not state its dp."""
        stated = self.stated
        return stated.devices * (stated.ep // gcd(stated.ep, stated.stage_devices))

    def key(self, name: str) -> str:
        return keys.KEYS[self.trainer][name]

    @cached_property
    def stated(self) -> Parallelism:
        """The degrees as they are written, whether or not they take effect."""
        return keys.read_degrees(self.config, self.trainer)

    def degrees(self, devices: int | None) -> Parallelism:
        """Without the layers. `devices` gives the dp that a pynative job does not state."""
        stated, config = self.stated, self.config
        if self.trainer == "graph":
            is_alone = not config.switch(keys.USE_PARALLEL, default=True)
            if is_alone and devices != stated.devices:  # A launcher can switch it on.
                stated = Parallelism(opt_threshold_kib=stated.opt_threshold_kib)
            elif keys.cuts_nothing(config):
                stated = Parallelism(dp=devices or stated.dp)
        elif devices is None:
            raise StratckptError(
                "a job of the pynative trainer does not state its dp",
                where=self.path,
                hint="give --devices N",
            )
        else:
            stated = replace(stated, dp=max(devices // stated.devices, 1))
        if stated.devices > MAX_DEVICES:
            message = f"{stated.devices} devices are past the limit of {MAX_DEVICES}"
            raise JobError(config.problem(self.key("degrees"), message))
        return stated

    def device_problem(self, devices: int | None) -> Problem | None:
        if devices is None or (found := self.degrees(devices)).devices == devices:
            return None
        factors = f"{found.cp} × {found.mp} × {found.pp}"
        message = (
            f"dp × cp × mp × pp is {found.dp} × {factors} = {found.devices}, not {devices} devices"
            if self.trainer == "graph"
            else f"cp × mp × pp is {factors}, which does not divide {devices} devices"
        )
        hint = f"`stratckpt infer degrees RUN --devices {devices}` lists the settings that fit"
        key = keys.KEYS[self.trainer].get("dp", self.key("degrees"))
        return self.config.problem(key, message, hint, found.devices, devices)

    def parallelism(self, devices: int | None, layers: int | None = None) -> Parallelism:
        """`layers` stands in for a count that the YAML does not give."""
        if problem := self.device_problem(devices):
            raise JobError(problem)
        return self.with_layers(self.degrees(devices), self.counts.layers or layers)

    def with_layers(self, degrees: Parallelism, layers: int | None) -> Parallelism:
        if not layers:
            return degrees
        try:
            return replace(degrees, chunks=keys.read_chunks(self.config, degrees, layers))
        except StagingError as error:
            problem = self.config.problem(self.key("chunks"), error.message, error.hint)
            raise JobError(problem) from None

    @cached_property
    def model_folder(self) -> Location | None:
        """`pretrained_model_dir`, if it is there: from the working folder, or beside the YAML."""
        name = self.config.get(keys.MODEL_FOLDER)
        if not name or not isinstance(name, str) or "://" in name:
            return None
        places = locate(name), self.path.parent / name
        return next((place for place in places if (place / CONFIG).is_file()), None)

    @property
    def lacks_model_folder(self) -> bool:
        return bool(self.config.get(keys.MODEL_FOLDER)) and self.model_folder is None

    @cached_property
    def model_keys(self) -> dict[str, Any]:
        inherited = {}
        if self.model_folder:
            path = self.model_folder / CONFIG
            inherited = parse_json(read_document(path), path)
            if not isinstance(inherited, dict):
                raise StratckptError("expected a JSON object", where=path)
        return usual_keys(inherited) | usual_keys(self.config.section(self.key("model")))

    @cached_property
    def model(self) -> Model | None:
        """None for an unknown family."""
        model = Model.from_keys(self.model_keys, self.trainer)
        # A missing config.json would have replaced the family's sizes.
        return model and replace(model, has_default_sizes=not self.lacks_model_folder)

    def model_among(self, names: Collection[str]) -> Model | None:
        """Where only the missing config.json names the family, parameter names may show it."""
        if self.model or self.model_keys.get("model_type") or not self.lacks_model_folder:
            return self.model
        named = Model.from_names(names)
        return named and replace(named.with_keys(self.model_keys), trainer=self.trainer)

    @cached_property
    def counts(self) -> Counts:
        sizes = Sizes(self.model.keys if self.model else self.model_keys)
        names = "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts"
        try:
            layers, heads, kv_heads, experts = (sizes.of(name, 0) or None for name in names)
        except StratckptError as error:
            raise JobError(self.config.problem(self.key("model"), error.message)) from None
        if self.model_keys.get("multi_latent_attention") or "kv_lora_rank" in sizes.keys:
            kv_heads = None  # Latent attention has no KV heads to cut.
        if (legacy := self.config.count(keys.LEGACY_EXPERTS, 0, least=0)) > 1:
            experts = experts or legacy
        return Counts(layers, heads, kv_heads, experts)


def read_job(name: StrPath | None) -> Job | None:
    return None if name is None else Job.read(locate(name))
