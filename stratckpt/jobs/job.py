"""A launch of MindFormers, as its YAML describes it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any

from stratckpt.core.limits import MAX_DEVICES
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.jobs import keys, loading
from stratckpt.jobs.adapters import read_lora
from stratckpt.jobs.batch import read_batch
from stratckpt.jobs.config import Config
from stratckpt.jobs.constraints import Counts
from stratckpt.jobs.degrees import cuts_nothing, read_chunks, read_degrees, read_trainer
from stratckpt.jobs.loading import Loading
from stratckpt.jobs.parallelism import Parallelism, StagingError
from stratckpt.jobs.yaml_values import JobError, Steps
from stratckpt.models import Model, Trainer
from stratckpt.models.adapters import Lora
from stratckpt.models.huggingface import CONFIG
from stratckpt.models.sizes import Sizes, usual_keys
from stratckpt.options import YAML_SUFFIXES, StrPath
from stratckpt.storage.documents import parse_json, read_document
from stratckpt.storage.location import Location, locate

_FIXED_SECTIONS = """model moe_config optimizer lr_schedule lr_scheduler seed parallel_config
    parallelism runner_config training""".split()
"""Where a value stays as it is, even as the alias of one that changes."""


def is_job(path: Location) -> bool:
    return path.suffix in YAML_SUFFIXES and not path.is_dir()


@dataclass(frozen=True, eq=False)
class Job:
    """A YAML, with what follows from its keys: degrees, model, batch and what it loads."""

    config: Config
    trainer: Trainer

    @classmethod
    def read(cls, path: Location) -> "Job":
        return cls._of(Config.read(path))

    @classmethod
    def from_text(cls, path: Location, text: str) -> "Job":
        """The job that `text` would be if it were saved at `path`."""
        from stratckpt.jobs.yaml_text import YamlText

        return cls._of(Config.of_text(YamlText(path, text)))

    @classmethod
    def _of(cls, config: Config) -> "Job":
        if not (trainer := read_trainer(config)):
            message = "not a MindFormers job: it has no parallel_config, parallelism or model"
            raise JobError(Problem(message, config.path, line=1))
        return cls(config, trainer)

    @property
    def path(self) -> Location:
        return self.config.path

    def with_keys(self, changes: Mapping[str, object]) -> "Job":
        """The job with these dotted keys set. No text is edited until `text` is asked for."""
        config = self.config.with_keys(changes, _follows_anchor)
        if config is self.config:
            return self
        job = Job(config, self.trainer)
        if keys.MODEL_FOLDER not in changes:  # A search makes thousands, and the disk is read once.
            vars(job).update(model_folder=self.model_folder, folder_keys=self.folder_keys)
        return job

    @property
    def text(self) -> str:
        return self.config.text

    @property
    def loading(self) -> Loading | None:
        return loading.read_loading(self.config, self.trainer)

    @property
    def load_path(self) -> str | None:
        """The folder that a launch would load, as the YAML spells it."""
        return loading.read_load_path(self.config, self.trainer)

    @property
    def resumes(self) -> bool:
        """Whether it loads the optimizer's state and its place in the data too."""
        return loading.read_resumes(self.config, self.trainer)

    @property
    def trains(self) -> bool:
        return self.config.get(keys.RUN_MODE) not in ("predict", "eval", "predict_with_train_model")

    @property
    def is_recent(self) -> bool:
        return loading.is_recent(self.config, self.trainer)

    @cached_property
    def is_legacy(self) -> bool:
        """Whether its model is of the kind before MCore, which goes by `type`."""
        stated = self.config.section(self.key("model"))
        is_mcore = self.config.get(keys.USE_LEGACY) is False or (
            "model_type" in stated and "type" not in stated
        )
        return self.trainer == "graph" and not is_mcore

    @cached_property
    def lora(self) -> Lora | None:
        """The job's LoRA adapters, if it has any."""
        return read_lora(self.config, self.trainer, is_legacy=self.is_legacy)

    @property
    def uses_muon(self) -> bool:
        return bool(self.config.get(keys.OPTIMIZER_TYPE) == "Muon")

    def batch_size(self, degrees: Parallelism) -> int:
        """The global batch under the job's own degrees. For a ramp, that of its end."""
        if self.trainer == "pynative":
            return self.config.count(keys.GLOBAL_BATCH)
        return read_batch(self.config, degrees).size

    @property
    def fewest_devices(self) -> int:
        """The fewest devices that a pynative job, which does not state its dp, can run on."""
        stated = self.stated
        return stated.devices * (stated.ep // gcd(stated.ep, stated.stage_devices))

    def key(self, name: str) -> str:
        return keys.KEYS[self.trainer][name]

    @cached_property
    def stated(self) -> Parallelism:
        """The degrees as they are written, whether or not they take effect."""
        return read_degrees(self.config, self.trainer)

    def degrees(self, devices: int | None) -> Parallelism:
        """The degrees in effect, without the layers. `devices` gives a pynative job its dp."""
        stated, config = self.stated, self.config
        if self.trainer == "graph":
            is_alone = not config.switch(keys.USE_PARALLEL, default=True)
            if is_alone and devices != stated.devices:  # A launcher can switch it on.
                stated = Parallelism(opt_threshold_kib=stated.opt_threshold_kib)
            elif cuts_nothing(config):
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
        """The degrees with their layers. `layers` stands in for a count that the YAML omits."""
        if problem := self.device_problem(devices):
            raise JobError(problem)
        return self.with_layers(self.degrees(devices), self.counts.layers or layers)

    def with_layers(self, degrees: Parallelism, layers: int | None) -> Parallelism:
        if not layers:
            return degrees
        try:
            return replace(degrees, chunks=read_chunks(self.config, degrees, layers))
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
    def folder_keys(self) -> dict[str, Any]:
        """The keys of the config.json in `pretrained_model_dir`."""
        if not self.model_folder:
            return {}
        path = self.model_folder / CONFIG
        found = parse_json(read_document(path), path)
        if not isinstance(found, dict):
            raise StratckptError("expected a JSON object", where=path)
        return found

    @cached_property
    def model_keys(self) -> dict[str, Any]:
        return usual_keys(self.folder_keys) | usual_keys(self.config.section(self.key("model")))

    @cached_property
    def model(self) -> Model | None:
        """The job's network, or None if its family is unknown."""
        return self._model_shown_by(())

    def model_among(self, names: Collection[str]) -> Model | None:
        """The model, or if only a missing config.json names it, the one that these names show."""
        return self.model or self._model_shown_by(names)

    def _model_shown_by(self, names: Collection[str]) -> Model | None:
        config = self.config
        if self.is_legacy and config.count(keys.LEGACY_EXPERTS, 0, least=0) > 1:
            return None  # With experts, LlamaConfig builds another network.
        own = dict(config.section(self.key("model")))
        if network := config.get("model.arch.type"):
            own["architectures"] = network
        # The trainer sets these for the network.
        if self.uses_muon or config.get("monitor_config.max_attention_logit_format"):
            own |= {"track_max_attention_logit": True, "muon": self.uses_muon}
        model = Model.of_job(
            own,
            self.trainer,
            inherited=self.folder_keys,
            lacks_folder=self.lacks_model_folder,
            names=names,
        )
        return model and replace(model, lora=self.lora)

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


def _follows_anchor(steps: Steps) -> bool:
    return steps[0] not in _FIXED_SECTIONS or (steps[0], steps[-1]) == ("model", "batch_size")
