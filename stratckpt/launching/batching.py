"""Which global batch the next launch gets, and whether its data goes on at the very next sample."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from stratckpt.core.devices import is_cluster_size
from stratckpt.errors import StratckptError
from stratckpt.findings import Problem
from stratckpt.jobs import keys
from stratckpt.jobs.adapting import adapt, dealing_degrees, stated_batch_size
from stratckpt.jobs.batch import GlobalBatch, nearest_sizes, read_batch
from stratckpt.jobs.constraints import Counts, obstacles, with_fitting_shards
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.risks import Risk
from stratckpt.text import counted


@dataclass(frozen=True)
class BatchChoice:
    new: Parallelism
    saved: int | None
    """The save's global batch, where the launch resumes from it."""
    samples: int | None
    asked: int | None
    """What --new-batch says."""
    accepted: Collection[Risk]

    def size_for(self, job: Job, counts: Counts) -> int:
        """The batch that was asked for, or else the job's, or else the save's.

        Raises if the degrees allow none of them.
        """
        own = stated_batch_size(job, self.new)
        if job.config.get(keys.BATCH_RAMP):  # The save has the batch that the ramp had reached.
            return self.asked or own or 1
        wanted = [self.asked] if self.asked else [size for size in (own, self.saved) if size]
        if not wanted:
            return nearest_sizes(1, self.new)[0]
        for size in wanted:
            if adapt(job, self.new, batch=size, counts=counts).keeps_batch:
                return size
        raise self.refusal(wanted[0], job, counts)

    def without_job(self, counts: Counts) -> GlobalBatch | None:
        """The batch to advise where there is no YAML, if one is known."""
        if not (size := self.asked or self.saved):
            return None
        if not (batch := GlobalBatch(1).dealt(size, self.new)):
            raise self.refusal(size, None, counts)
        if lost := self._lost_position(size, self._graph_start(size), "the job"):
            Risk.LOST_DATA_POSITION.refuse(lost, self.risks)
        return batch

    def require_position(self, job: Job, skipped: int) -> None:
        """Refuse a job that would train on some samples again."""
        size = job.batch_size(self.new)
        if job.trainer == "pynative":
            unit = self.new.dp * read_batch(job.config, self.new).micro_size
            start = (self.samples or 0) // unit * unit
        elif skipped:  # The skip's own key then gives the position.
            return
        else:
            is_sunk = job.config.switch(keys.SINK_MODE, default=True)
            sunk = job.config.count(keys.SINK_SIZE, least=-1) if is_sunk else 1
            start = self._graph_start(size, max(sunk, 1))
        if lost := self._lost_position(size, start, job.path):
            Risk.LOST_DATA_POSITION.refuse(lost, self.risks)

    @property
    def risks(self) -> Collection[Risk]:
        """The accepted risks. Asking for a batch accepts the part of one that it repeats."""
        return {*self.accepted, Risk.LOST_DATA_POSITION} if self.asked else self.accepted

    def refusal(self, size: int, job: Job | None, counts: Counts) -> StratckptError:
        new, nearest = self.new, nearest_sizes(size, self.new)
        ways = [
            f"--dp {x.dp} ({x.devices} devices)"
            for x in islice(self._keeping(size, job, counts), 2)
        ]
        exact = [n for n in self._sizes_near(size) if self._graph_start(n) == self.samples]
        offered = exact[0] if exact and new.trainer == "graph" else nearest[0]
        repeated = (self.samples or 0) - self._start(offered)
        cost = f", which trains on {counted(repeated, 'sample')} again" if repeated else ""
        keep = f"{' or '.join(ways)} would keep it; or, " if ways and not self.asked else ""
        verb = "cannot take a" if self.asked else "cannot keep the"
        return StratckptError(
            f"{dealing_degrees(size, new)} {verb} global batch of {size}",
            where=job.path if job else "",
            hint=f"{keep}to go on with another batch{cost}, --new-batch {offered}",
        )

    def _keeping(self, size: int, job: Job | None, counts: Counts) -> Iterator[Parallelism]:
        """The degrees that differ only in dp and keep the batch, the nearest first."""
        dps = [dp for dp in range(1, min(size, 4 * self.new.dp) + 1) if size % dp == 0]
        for dp in sorted(dps, key=lambda dp: abs(dp - self.new.dp)):
            other = replace(self.new, dp=dp)
            other = with_fitting_shards(other, counts, uses_muon=bool(job and job.uses_muon))
            if job:
                is_refused = bool(adapt(job, other, batch=size, counts=counts).obstacles)
            else:
                is_refused = not GlobalBatch(1).dealt(size, other) or any(obstacles(other, counts))
                is_refused |= other.trainer == "graph" and not is_cluster_size(other.devices)
            if not is_refused:
                yield other

    def _sizes_near(self, size: int) -> list[int]:
        """The batches within a factor of two that the degrees allow, the nearest first."""
        sizes = range(nearest_sizes(-(-size // 2), self.new)[0], 2 * size + 1, self.new.dp)
        return sorted(sizes[:4096], key=lambda near: abs(near - size))

    def _start(self, size: int) -> int:
        """The sample at which the data goes on, with the smallest micro-batches."""
        if self.new.trainer == "graph":
            return self._graph_start(size)
        return (self.samples or 0) // self.new.dp * self.new.dp

    def _graph_start(self, size: int, sunk: int = 1) -> int:
        samples, saved = self.samples or 0, self.saved
        if not saved or saved == size:
            return samples
        steps = int(samples // saved * (saved / size))  # In floats, as the trainer has it.
        return steps // sunk * sunk * size

    def _lost_position(self, size: int, start: int, where: object) -> Problem | None:
        if self.samples is None or start == self.samples:
            return None
        message = (
            f"with a global batch of {size} on dp {self.new.dp}, the data goes on at sample "
            f"{start}, though {self.samples} were trained on"
        )
        is_other = self.saved not in (None, size)
        hint = f"to keep the saved batch, --new-batch {self.saved}" if is_other else ""
        return Problem(message, where, hint=hint)
