"""What a launch goes on with: the options given now, and those that earlier launches were given.

A choice belongs to the save at which it was made. Any later launch from that save inherits it, and
the saves that such a launch writes have it built in.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stratckpt.errors import warn
from stratckpt.findings import Problem
from stratckpt.forms.history import History
from stratckpt.forms.launches import Launch, SaveId, Skip
from stratckpt.forms.places import PLACE_MARK, Save
from stratckpt.jobs.yaml_values import JobError
from stratckpt.launching.skipping import DATA_SKIP
from stratckpt.risks import Risk
from stratckpt.workflows.resume.notes import Notes
from stratckpt.workflows.resume.request import Request


@dataclass(frozen=True, kw_only=True)
class Choices:
    loaded: SaveId | None
    """The save to go on from. For a copy, that is its original."""
    earlier_skips: tuple[Skip, ...]
    """Those made before that save."""
    skip_batches: int
    new_batch: int | None
    accept: tuple[str, ...]

    @classmethod
    def at(cls, save: Save | None, request: Request, history: History) -> "Choices":
        loaded = (save.folder.copy_of or history.id_of(save)) if save else None
        launches = (x for x in [*history.launches.values()][::-1] if is_same(x.loaded, loaded))
        own = history.launch_of(save) if save else None
        before = next(launches, own if save and save.is_copy else None)
        notes = Notes.of(before)
        skips = before.skips if before else own.skips if own else ()
        remembered = notes.accept if notes.job == request.job_digest else []
        given = request.skip_batches
        if given is None and notes.skip_batches and request.new_batch:
            given = -(-skips[-1].samples // request.new_batch)  # As many as cover the same data.
        return cls(
            loaded=loaded,
            earlier_skips=skips[:-1] if notes.skip_batches else skips,
            skip_batches=notes.skip_batches if given is None else given,
            new_batch=request.new_batch or Notes.of(before or own).new_batch,
            accept=tuple(sorted({*remembered, *(x.value for x in request.reading.accepted)})),
        )

    @property
    def accepted(self) -> frozenset[Risk]:
        return frozenset(map(Risk.named, self.accept))

    def are_those_of(self, launch: Launch) -> bool:
        notes = Notes.of(launch)
        is_alike = (self.skip_batches, self.new_batch) == (notes.skip_batches, notes.new_batch)
        return is_alike and is_same(self.loaded, launch.loaded)

    def skips(self, batch_size: int) -> tuple[Skip, ...]:
        """All the skips that are in force in a launch with this global batch."""
        step = (self.loaded and self.loaded.global_step) or 0
        own = Skip(step, self.skip_batches, self.skip_batches * batch_size)
        return (*self.earlier_skips, own) if self.skip_batches else self.earlier_skips

    def require_skips_kept(self, request: Request, last: Launch | None) -> None:
        """Refuse going back to before a skip, or warn if --step asks for that.

        Such a launch trains on the skipped batches, as no trainer can skip midway.
        """
        if not last or is_same(last.loaded, self.loaded):
            return
        for skip in (skip for skip in last.skips if skip not in self.earlier_skips):
            if self.loaded and skip.global_step == self.loaded.global_step:
                continue  # It was made at this save, so it is inherited or replaced.
            message = (
                f"going back to before global step {skip.global_step}, so the batches that were "
                f"skipped there ({skip.batches}) will be trained on"
            )
            if request.reading.step is None:
                problem = Problem(message, request.root, hint="restore that step's save")
                Risk.LOST_DATA_POSITION.refuse(problem, self.accepted)
            else:
                warn(message)

    def batch_size(self, request: Request, saved: int | None, last: Launch | None) -> int | None:
        """The global batch to go on with: that of the save, unless another is asked for.

        An edit of the job that changes each replica's share may be meant, so it is not overruled.
        """
        notes, (size, dp) = Notes.of(last), stated_batch(request)
        wanted = self.new_batch or saved
        if request.new_batch or not (wanted and notes.job_batch and notes.job_dp):
            return wanted
        if size not in (wanted, notes.job_batch) and size * notes.job_dp != notes.job_batch * dp:
            job = request.job
            message = f"the global batch has been edited to {size}, and the run's is {wanted}"
            hint = f"say which to go on with: --new-batch {size} or --new-batch {wanted}"
            raise JobError(job.config.problem(job.key("micro_size"), message, hint))
        return wanted


def stated_batch(request: Request) -> tuple[int, int]:
    """The global batch of the user's job, and the dp that it is stated for."""
    job = request.job
    degrees = job.degrees(job.stated.devices)
    return job.batch_size(degrees), degrees.dp


def require_data_skip_unedited(request: Request, last: Launch | None) -> None:
    """Refuse a `data_skip_steps` that was set or changed after the first launch.

    The job's own `data_skip_steps` names a place in the data, which only its start can use.
    """
    config = request.job.config
    if last and config.get(DATA_SKIP, 0) not in (0, Notes.of(last).job_data_skip):
        message = "it would send every later launch back to the same batch"
        hint = "take it out, and give --skip-batches N once"
        raise JobError(config.problem(DATA_SKIP, message, hint))


def is_same(a: SaveId | None, b: SaveId | None) -> bool:
    """Whether two names are of one save, in the run's own folder or in a mirror of it."""
    if not (a and b):
        return a is b
    return a.text.rpartition(PLACE_MARK)[2] == b.text.rpartition(PLACE_MARK)[2] and a[1:] == b[1:]


def skipped(skips: Sequence[Skip]) -> int:
    """The samples that these skips pass over."""
    return sum(skip.samples for skip in skips)
