"""The functions that prepare a job's next launch."""

from collections.abc import Sequence
from typing import Literal

from stratckpt.api import SILENT, UNCHANGED, locate_all
from stratckpt.errors import require_file_name
from stratckpt.options import Degrees, Reading, StrPath
from stratckpt.progress import Progress
from stratckpt.results.resumed import Resumed
from stratckpt.results.written import Written
from stratckpt.storage.location import locate
from stratckpt.workflows import command


@command
def resume(
    job: StrPath,
    devices: int,
    *,
    sources: StrPath | Sequence[StrPath] = (),
    step: int | str | None = None,
    skip_batches: int | None = None,
    new_batch: int | None = None,
    config: StrPath | None = None,
    accept: Sequence[str] = (),
    dry_run: bool = False,
    jobs: int | None = None,
    memory: int | None = None,
    progress: Progress = SILENT,
) -> Resumed:
    """Prepare the launch of `job` on `devices` devices that goes on from its last sound save.

    `sources` are further places to look for saves. `config` is the YAML that saved those which
    have none beside them, if that is not `job`. `memory` is in bytes.
    """
    from stratckpt.checkpoint.workers import Workers
    from stratckpt.jobs.job import Job
    from stratckpt.workflows import resume as workflow
    from stratckpt.workflows.resume.request import Request
    from stratckpt.writing.sequence import Execution

    request = Request(
        job=Job.read(locate(job)),
        devices=devices,
        sources=locate_all(sources) if sources else [],
        reading=Reading(step=step, config=config, accept=accept),
        skip_batches=skip_batches,
        new_batch=new_batch,
    )
    return workflow.resume(request, Execution(Workers(memory, jobs), progress, dry_run=dry_run))


@command
def rewrite_job(
    job: StrPath,
    output: StrPath,
    degrees: Degrees = UNCHANGED,
    *,
    devices: int | None = None,
    trainer: Literal["graph", "pynative"] | None = None,
    new_batch: int | None = None,
    accept: Sequence[str] = (),
    force: bool = False,
) -> Written:
    """Write the YAML `job` for other degrees, devices or another trainer, with no weights."""
    from stratckpt.jobs.job import Job
    from stratckpt.workflows import rewrite

    require_file_name(output)
    change = rewrite.Change(degrees, devices, trainer, new_batch, Reading(accept=accept).accepted)
    return rewrite.rewrite_job(Job.read(locate(job)), locate(output), change, force=force)
