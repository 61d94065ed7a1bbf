"""Every way in which a job would not take up a checkpoint.

MindFormers' loaders skip what they cannot match, so a job that lacks a layer or names its moments
otherwise launches all the same. `reshard`, `diff`, `validate` and an import all ask here first.
"""

from collections.abc import Collection, Iterable

from stratckpt.checkpoint.outline import Outline
from stratckpt.findings import Fault, Problem
from stratckpt.jobs.job import Job
from stratckpt.launching.fit import network, training
from stratckpt.origin.facts import Origin
from stratckpt.risks import Risk


def fit(source: Outline, origin: Origin, job: Job, *, resumes: bool) -> list[Problem]:
    """What `job` would lack, skip, read in another order or compute differently.

    With `resumes`, the job is to go on with the optimizer's state and the data too. Its degrees and
    its load path are the matter of `fit.loading`.
    """
    problems = list(network.misfits(source, origin, job))
    if resumes and not any(problem.fault is Fault.OTHER_SHAPES for problem in problems):
        problems += training.misfits(source, origin, job)
    return problems


def require_fit(problems: Iterable[Problem], accepted: Collection[Risk]) -> None:
    """Raise the first problem that the user has not accepted."""
    for problem in problems:
        if not (risk := Risk.of(problem.fault)):
            raise problem.error()
        risk.refuse(problem, accepted)
