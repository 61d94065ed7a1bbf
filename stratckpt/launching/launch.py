"""The launch that an output is for: its job.yaml, or else the keys to set in any job."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stratckpt.errors import StratckptError
from stratckpt.jobs import keys
from stratckpt.jobs.constraints import Counts
from stratckpt.jobs.job import Job
from stratckpt.launching.placement import Placed
from stratckpt.launching.settings import LaunchSettings
from stratckpt.launching.target import Target, Writing
from stratckpt.models.huggingface import OPTIONS
from stratckpt.origin.facts import Origin
from stratckpt.origin.rows import has_present_defaults, patterns_of
from stratckpt.placing.counting import counts_shown
from stratckpt.risks import Risk
from stratckpt.views.viewed import Viewed


@dataclass(frozen=True)
class Launch:
    viewed: Viewed
    """The output's tensors."""
    target: Target
    placed: Placed
    writing: Writing
    accepted: Collection[Risk]
    skipped_samples: int = 0
    """How far the data is ahead of the steps."""

    def __post_init__(self) -> None:
        form, trainer = self.target.form, self.placed.parallelism.trainer
        if trainer not in form.trainers and self.target.has_own_job:
            raise StratckptError(
                f"the {trainer} trainer cannot load {form.title}",
                where=self.target.job.path if self.target.job else "",
                hint="leave out --as",
            )
        if not form.is_sharded:
            self._require_any_cut_to_fit()

    @property
    def is_possible(self) -> bool:
        """Whether the output's trainer loads its form."""
        return self.placed.parallelism.trainer in self.target.form.trainers

    def job(self, load_path: str, more_keys: Mapping[str, object] | None = None) -> Job | None:
        """The job to launch, checked by every launch rule. None without a YAML to make it from."""
        if not (self.target.job and self.is_possible):
            return None
        keys_of_job = stated_order(self.viewed.origin, self.target.job)
        more = {**keys_of_job, **self.writing.keys, **(more_keys or {})}
        return self._settings(load_path, {}, more).job(self.target.job)

    def key_lines(self, load_path: str) -> list[str]:
        origin = self.viewed.origin
        if not self.is_possible or (origin.adapters and origin.adapters.is_alone):
            return []
        model_keys = {**_unusual_options(origin), **self.viewed.model_keys}
        settings = self._settings(load_path, model_keys, self.placed.keys)
        return settings.key_lines(
            with_degrees=self.target.form.is_sharded or self.target.to is not None,
            is_mcore=origin.named is not None and not origin.named.family.is_legacy,
            knows_dp=self.target.knows_dp(origin),
        )

    def _settings(
        self, load_path: str, model_keys: Mapping[str, Any], more: Mapping[str, Any]
    ) -> LaunchSettings:
        origin, loading = self.viewed.origin, self.target.form.loading
        assert loading
        return LaunchSettings(
            old=origin.parallelism,
            new=self.placed.parallelism,
            loading=loading,
            load_path=load_path,
            resumes=origin.resumes,
            counts=self._counts,
            batch_size=origin.position.batch_size,
            samples=origin.position.samples,
            skipped_samples=self.skipped_samples,
            new_batch=self.writing.new_batch,
            accepted=self.accepted,
            model_keys=model_keys,
            output_dir=self.writing.output_dir,
            more_keys=more,
            saved_job=origin.job,
            is_saved_job=not self.target.has_own_job,
        )

    @property
    def _counts(self) -> Counts:
        model, tensors = self.viewed.origin.network, self.viewed.checkpoint.tensors
        shown = counts_shown((model.weight(n), t.shape) for n, t in tensors.items() if model)
        return replace(shown, layers=len(self.placed.parallelism.layer_stages) or None)

    def _require_any_cut_to_fit(self) -> None:
        """Refuse fused rows that are grouped per rank, unless mp is known to be 1.

        A loader cuts whole tensors without moving rows.
        """
        per_rank = [name for name, order in self.viewed.origin.rows.orders.items() if order.ratio]
        is_mp_open = self.target.job is None and self.target.to is None
        if per_rank and (self.placed.parallelism.mp > 1 or is_mp_open):
            raise StratckptError(
                f"the rows of {patterns_of(per_rank)} are grouped per model-parallel rank, which a "
                "job's loader cannot do from whole tensors",
                hint="add --mp 1; or write shards, with --as safetensors or --as checkpoint2",
            )


def stated_order(origin: Origin, job: Job) -> keys.Keys:
    """The keys by which a job states the row order, where nothing in it shows the order yet.

    The job that the launch saves is then evidence enough for the next reshard.
    """
    model = job.model or origin.network
    if not model or has_present_defaults(job, model):
        return {}
    if model.family.is_legacy:
        orders = [order.ratio for order in origin.rows.orders.values()]
        return {keys.USE_LEGACY: True} if orders and all(x == () for x in orders) else {}
    return {f"{job.key('model')}.{key}": x for key, x in origin.rows.keys_for(model).items()}


def _unusual_options(origin: Origin) -> keys.Keys:
    """The model's keys without which a job would expect other names or another row order."""
    if not (model := origin.network):
        return {}
    usual = replace(model, given={})
    options = {key: model.holds(key) for key in OPTIONS} if origin.model else {}
    options |= origin.rows.keys_for(model)
    return {key: value for key, value in options.items() if value != usual.holds(key)}
