"""A job, rewritten for the other trainer.

1. Each setting is carried over under the other trainer's key. `table` pairs the keys.
2. A key that nothing carried over is refused by name, unless it cannot change the training.
3. The degrees and the batch are set as for any new launch.
"""

from collections.abc import Collection
from dataclasses import replace

from stratckpt.findings import Problem
from stratckpt.jobs import keys
from stratckpt.jobs.adapting import adapt
from stratckpt.jobs.constraints import with_fitting_shards
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism, even_chunks
from stratckpt.jobs.translation import table
from stratckpt.jobs.translation.carrier import Carrier
from stratckpt.jobs.translation.to_graph import carry_to_graph
from stratckpt.jobs.translation.to_pynative import carry_to_pynative
from stratckpt.jobs.yaml_values import JobError, block_lines
from stratckpt.models import Model, Trainer
from stratckpt.risks import Risk
from stratckpt.text import some

_ORDER = """checkpoint training runner_config runner_wrapper optimizer lr_scheduler lr_schedule
    parallelism parallel_config parallel recompute recompute_config context train_dataset
    train_dataset_task model callbacks""".split()
"""Of the sections, after the keys that stand alone."""


def translated(
    job: Job, trainer: Trainer, *, devices: int | None = None, accepted: Collection[Risk] = ()
) -> Job:
    """The job that trains as `job` does, on the same degrees, under `trainer`.

    A pynative job needs `devices`, for its dp. The result is not checked: degrees that only the
    old trainer can run are left for the caller to change, or to refuse.
    """
    if job.trainer == trainer:
        return job
    model = _require_model(job, trainer)
    old = job.with_layers(job.degrees(devices), model.layers)
    batch_size = job.batch_size(old)
    carrier = Carrier(job)
    (carry_to_graph if trainer == "graph" else carry_to_pynative)(carrier, model, old, batch_size)
    carrier.lose_the_rest(table.HARMLESS[job.trainer], table.USUAL[job.trainer])
    if carrier.losses:
        Risk.UNSTATED_KEY.refuse(_as_one(carrier.losses), accepted)
    new = Job.from_text(job.path, _text(carrier, trainer))
    degrees = with_fitting_shards(_under(old, trainer), new.counts, uses_muon=new.uses_muon)
    return adapt(new, degrees, batch=batch_size).job


def _require_model(job: Job, trainer: Trainer) -> Model:
    config, model = job.config, job.model
    if job.lacks_model_folder:
        message = f"it has no config.json here, and the {trainer} trainer needs that file's keys"
        raise JobError(config.problem(keys.MODEL_FOLDER, message, "run this where the folder is"))
    if not job.trains:
        raise JobError(config.problem(keys.RUN_MODE, "only a job that trains can be translated"))
    if job.is_legacy or not model or trainer not in model.family.trainers:
        name = model.family.name if model and not job.is_legacy else "this model"
        message = f"the {trainer} trainer does not have {name}"
        raise JobError(config.problem(job.key("model"), message, "leave out --trainer"))
    return model


def _as_one(losses: list[Problem]) -> Problem:
    """The first loss, and the keys of the others, so that one run shows all that needs a choice."""
    first, *others = losses
    more = f". Nor can it follow {some([p.item for p in others], 20)}" if others else ""
    return replace(first, message=first.message + more, hint=first.hint or "take it out")


def _under(old: Parallelism, trainer: Trainer) -> Parallelism:
    """The same degrees, without what only the old trainer has."""
    chunks = old.chunks
    if old.folds_back or any(0 in row for row in chunks):
        chunks = even_chunks(len(old.layer_stages), old.pp, old.interleave)
    return replace(
        old,
        trainer=trainer,
        chunks=chunks,
        folds_back=False,
        dense_shards=None,
        opt_threshold_kib=None,
    )


def _text(carrier: Carrier, trainer: Trainer) -> str:
    written = carrier.written
    alone = {key: value for key, value in written.items() if key not in _ORDER}
    parts = [alone, *({key: written[key]} for key in _ORDER if key in written)]
    remarks = [f"For MindFormers' {trainer} trainer.", *carrier.remarks]
    heading = "\n".join(f"# {remark}" for remark in remarks)
    return "\n\n".join([heading, *("\n".join(block_lines(part)) for part in parts if part)]) + "\n"
