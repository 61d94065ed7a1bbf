"""`reshard`: open a run, view its tensors, place them for the target, plan the files, write."""

from dataclasses import replace
from functools import partial

from stratckpt.errors import StratckptError
from stratckpt.forms.form import Request
from stratckpt.forms.registry import form_named
from stratckpt.launching.target import Writing
from stratckpt.options import JOB_FILE, Reading
from stratckpt.origin.evidence import RECORD_TOPIC
from stratckpt.results.written import Resharded
from stratckpt.storage.location import Location, locate
from stratckpt.workflows.arithmetic import steps as arithmetic
from stratckpt.workflows.folders import WHOLE, write_folder
from stratckpt.workflows.preparing import Prepared, prepare
from stratckpt.workflows.viewing import opened
from stratckpt.writing.sequence import Execution

_A_COPY = "COPY_ON_A_DISK"


def reshard(
    run: Location, output: Location | None, reading: Reading, writing: Writing, execution: Execution
) -> Resharded:
    """Open a run, prepare it for its target, and write it. A dry run needs no output."""
    if not (writing.has_target or reading.names):
        raise StratckptError(
            "there is no target", hint="give --to JOB, degrees such as --mp 2, or --as"
        )
    if output and writing.model and output.resolve() == writing.model.resolve():
        raise StratckptError("the output is the --model folder", where=output, hint="pick another")
    path = run.absolute() if execution.scheduler else run  # A cluster's workers start elsewhere.
    form = form_named(writing.form) if writing.form else None
    if writing.edits.starts_fresh or (form and form.is_model_folder):
        reading = replace(reading, optimizer=False)
    open_one = partial(opened, in_part=writing.ranks is not None)
    source, viewed = arithmetic.opened(path, reading, writing.edits, open_one, form, writing.model)
    prepared = prepare(source, viewed, reading, writing)
    return write_prepared(prepared, output, reading, writing, execution)


def write_prepared(
    prepared: Prepared,
    output: Location | None,
    reading: Reading,
    writing: Writing,
    execution: Execution,
) -> Resharded:
    """Make the job, which may still be refused; then plan the files, and write them."""
    form, placed, launch = prepared.target.form, prepared.placed, prepared.launch
    root = locate(writing.load_path) if writing.load_path else output or Location()
    job, keys = None, list[str]()
    if launch:  # MindFormers loads from a disk, and starts at random where it finds nothing.
        is_on_disk = not root.store.is_remote
        folder = form.load_path(root if is_on_disk else locate(_A_COPY))
        job = launch.job(str(folder if writing.load_path else folder.resolve()))
        prepared = prepared.for_job(job)
        job = job if is_on_disk else None
        keys = [] if job else launch.key_lines(str(folder))

    viewed = prepared.viewed
    known = viewed.known()
    if placed.is_certain:
        known[RECORD_TOPIC] = placed.parallelism.as_json()
    tensors = replace(viewed.checkpoint, recorded=known)
    request = Request(
        tensors,
        prepared.assignment,
        form.name,
        remove_redundancy=writing.remove_redundancy,
        part_bytes=writing.part_size,
        accepted=reading.accepted,
        stated_counters=writing.counters,
    )
    plan = form.plan(request)
    advice = {JOB_FILE: job.text.encode()} if job else {}
    resumes = bool(launch and launch.is_possible and viewed.origin.resumes)
    plan = replace(
        plan,
        opening={**plan.opening, **viewed.documents, **advice},
        advisory=[*advice],
        must_be_finite=resumes or job is not None,
    )
    setting = placed.parallelism.setting if form.is_sharded else WHOLE
    source = prepared.source
    result = write_folder(source, request, plan, output, reading, writing, execution, setting)
    return replace(
        result,
        derivation=placed.derivation,
        resumes=resumes,
        job=(output / JOB_FILE).public if output and job and not result.awaited_ranks else None,
        keys=tuple(keys),
        launch_devices=placed.parallelism.devices,
    )
