"""JOB: a MindFormers YAML, before it costs a launch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches

from stratckpt.core.devices import CLUSTER_SIZES, is_cluster_size
from stratckpt.findings import Problem
from stratckpt.jobs import constraints, keys
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism, StagingError, offset_rows
from stratckpt.jobs.yaml_values import JobError
from stratckpt.validation.registry import WARNING, Checks


@dataclass(frozen=True)
class Unread:
    """What stopped the reading of a job."""

    file: Problem | None = None
    value: Problem | None = None


@dataclass(frozen=True)
class Launch:
    job: Job
    degrees: Parallelism
    devices: int | None
    """What --devices says."""

    @classmethod
    def of(cls, job: Job, devices: int | None) -> "Launch":
        _ = job.form, job.counts  # Reading them checks their values.
        is_open = job.trainer == "pynative" and devices is None
        return cls(job, job.stated if is_open else job.degrees(devices), devices)

    @property
    def is_graph(self) -> bool:
        return self.job.trainer == "graph"

    @property
    def knows_dp(self) -> bool:
        return self.is_graph or self.degrees.devices == self.devices

    def problems(self, obstacles: Iterable[constraints.Obstacle]) -> Iterator[Problem]:
        for degree, message in obstacles:
            yield self.job.config.problem(self.job.key(degree), message)


READING = Checks[Unread]()
LAUNCH = Checks[Launch]()


@READING.rule("JOB001")
def unreadable_job(unread: Unread) -> Iterator[Problem]:
    """The file is not a job's YAML, or one of its bases cannot be read.

    Tags that would run code are refused, as is a file past 256 KiB, or past 50,000 values once its
    aliases are expanded.
    """
    yield from filter(None, [unread.file])


@READING.rule("JOB002")
def wrong_value(unread: Unread) -> Iterator[Problem]:
    """A degree, size or switch has a value of the wrong type or range.

    The other rules need these values, so they wait until it is mended.
    """
    yield from filter(None, [unread.value])


@LAUNCH.rule("JOB003")
def unknown_parallel_key(launch: Launch) -> Iterator[Problem]:
    """`parallel_config` or `parallelism` has a key that MindFormers 2.1 refuses.

    `pp_interleave_num` and `offset` belong under `model.model_config`.
    """
    job, section = launch.job, launch.job.key("degrees")
    places = {key.rpartition(".")[2]: key for key in keys.KEYS[job.trainer].values()}
    known = [name for name, key in places.items() if key.startswith(f"{section}.")]
    known += keys.OTHER_DEGREE_KEYS[job.trainer]
    for name in map(str, job.config.section(section)):
        if name not in known:
            meant = [places[name]] if name in places else get_close_matches(name[:80], known, 1)
            hint = f"did you mean {meant[0]}?" if meant else ""
            yield job.config.problem(f"{section}.{name}", "MindFormers has no such key", hint)


@LAUNCH.rule("JOB004")
def degrees_against_devices(launch: Launch) -> Iterator[Problem]:
    """The degrees do not multiply to the number of devices that --devices gives.

    dp × cp × mp × pp is the device count. ep adds no devices.
    """
    yield from filter(None, [launch.job.device_problem(launch.devices)])


@LAUNCH.rule("JOB005")
def uneven_heads(launch: Launch) -> Iterator[Problem]:
    """mp does not divide the attention heads, or the KV heads.

    Each model-parallel rank computes whole heads.
    """
    return launch.problems(constraints.uneven_heads(launch.degrees, launch.job.counts))


@LAUNCH.rule("JOB006")
def uneven_experts(launch: Launch) -> Iterator[Problem]:
    """ep does not divide the number of experts.

    Each expert-parallel rank holds whole experts.
    """
    return launch.problems(constraints.uneven_experts(launch.degrees, launch.job.counts))


@LAUNCH.rule("JOB007")
def uneven_groups(launch: Launch) -> Iterator[Problem]:
    """Expert or FSDP groups do not fit into a stage's devices.

    In the graph trainer ep divides dp × mp, and cp does not count. In the pynative trainer it
    divides the FSDP degree × mp, which is known only with --devices.
    """
    return launch.problems(constraints.uneven_groups(launch.degrees) if launch.knows_dp else ())


@LAUNCH.rule("JOB008")
def layers_against_stages(launch: Launch) -> Iterator[Problem]:
    """`offset` or `pipeline_parallel_layers_per_stage` does not deal out the model's layers.

    Each of the pp × interleave chunks gets an equal share plus its offset, so the offsets add up to
    the layers left over. Only the first and the last chunk may be empty. MTP layers do not count.
    """
    job, degrees = launch.job, launch.degrees
    layers, key = job.counts.layers, job.key("chunks")
    try:
        job.with_layers(degrees, layers)
        if launch.is_graph and degrees.pp > 1:
            offset_rows(job.config.get(key, 0), degrees.pp, degrees.interleave)
    except JobError as error:
        yield error.problem
    except StagingError as error:
        yield job.config.problem(key, error.message)


@LAUNCH.rule("JOB009")
def batch_against_degrees(launch: Launch) -> Iterator[Problem]:
    """The batch cannot be dealt to the devices.

    A pipeline of the graph trainer needs more than one micro-batch. In the pynative trainer,
    dp × `local_batch_size` divides `global_batch_size`.
    """
    config, degrees = launch.job.config, launch.degrees
    batch = keys.read_batch(config, degrees)
    if launch.is_graph:
        if degrees.pp > 1 and batch.micro_count == 1:
            message = f"{degrees.pp} stages need more than 1 micro-batch"
            yield config.problem(keys.MICRO_BATCHES, message, f"make it at least {degrees.pp}")
    elif batch.size != (size := config.count(keys.GLOBAL_BATCH)):
        dp = degrees.dp if launch.knows_dp else "dp"
        message = f"{size} is not a multiple of dp × local_batch_size = {dp} × {batch.micro_size}"
        yield config.problem(keys.GLOBAL_BATCH, message)


@LAUNCH.rule("JOB010", WARNING)
def few_micro_batches(launch: Launch) -> Iterator[Problem]:
    """There are fewer micro-batches than pipeline stages.

    The job passes MindSpore's parallel pass, but may fail later, and its stages mostly wait.
    """
    config, pp = launch.job.config, launch.degrees.pp
    if launch.is_graph and 1 < (count := config.count(keys.MICRO_BATCHES)) < pp:
        message = f"{count} micro-batches cannot fill {pp} stages"
        yield config.problem(keys.MICRO_BATCHES, message, f"make it at least {pp}", count, pp)


@LAUNCH.rule("JOB011")
def dataset_strategy_against_dp(launch: Launch) -> Iterator[Problem]:
    """A row of `dataset_strategy` does not start with dp.

    An anchor such as `*dp` holds only within one file, so a base keeps its own dp there.
    """
    config, dp = launch.job.config, launch.degrees.dp
    rows = config.get(keys.DATASET_STRATEGY)
    is_used = launch.is_graph and config.get(keys.USE_PARALLEL) is not False
    if not is_used or keys.cuts_nothing(config) or rows is None or isinstance(rows, str):
        return
    if not isinstance(rows, list) or not all(isinstance(row, list) and row for row in rows):
        yield config.bad_value(keys.DATASET_STRATEGY, f"a list of rows, as in [[{dp}, 1]]").problem
    elif wrong := [row[0] for row in rows if row[0] != dp]:
        message = f"a row starts with {wrong[0]!r:.20}, but dp is {dp}"
        problem = config.problem(keys.DATASET_STRATEGY, message, f"start each row with {dp}")
        yield replace(problem, actual=wrong[0] if type(wrong[0]) is int else None, expected=dp)


@LAUNCH.rule("JOB012")
def no_sequence_parallelism(launch: Launch) -> Iterator[Problem]:
    """mp is above 1 without sequence parallelism, where MindFormers demands it.

    The graph trainer demands it for models with experts, and the pynative trainer for all.
    """
    job, key = launch.job, launch.job.key("sequence_parallel")
    is_needed = launch.degrees.mp > 1 and (not launch.is_graph or (job.counts.experts or 1) > 1)
    if is_needed and not job.config.switch(key):
        yield job.config.problem(key, f"mp {launch.degrees.mp} needs it to be True")


@LAUNCH.rule("JOB013", WARNING)
def unknown_model(launch: Launch) -> Iterator[Problem]:
    """`pretrained_model_dir` has no config.json here, or the model is of no known family.

    The degrees are then checked only against the sizes that the YAML states.
    """
    job, effect = launch.job, "sizes that the YAML omits are not checked"
    if job.lacks_model_folder:
        yield job.config.problem(keys.MODEL_FOLDER, f"there is no config.json here, so {effect}")
    elif not job.model:
        yield job.config.problem(job.key("model"), f"its family is unknown, so {effect}")


@LAUNCH.rule("JOB014", WARNING)
def doubtful_device_count(launch: Launch) -> Iterator[Problem]:
    """The degrees are switched off, or need a number of devices that MindSpore does not run on.

    With `use_parallel: False` the graph trainer ignores them, unless the launcher overrides that.
    """
    job, devices = launch.job, launch.degrees.devices
    if launch.is_graph and devices < job.stated.devices and not keys.cuts_nothing(job.config):
        message = f"it is off, so the degrees for {job.stated.devices} devices have no effect"
        yield job.config.problem(keys.USE_PARALLEL, message)
    elif launch.is_graph and not is_cluster_size(devices):
        message = f"MindSpore 2.10 runs on {CLUSTER_SIZES} devices, not {devices}"
        yield job.config.problem(job.key("degrees"), message)
