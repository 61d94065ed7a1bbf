"""Rules on how the data reaches the devices."""

from collections.abc import Iterator

from stratckpt.jobs import keys
from stratckpt.jobs.batch import read_ramp
from stratckpt.jobs.degrees import MANUAL_MODE
from stratckpt.jobs.rules.registry import GRAPH, Launch, Unmet, rule


@rule("JOB009")
def batch_against_degrees(launch: Launch) -> Iterator[Unmet]:
    """The batch cannot be dealt to the devices.

    A pipeline of the graph trainer needs more than one micro-batch, and `zero_bubble_v` two for
    each stage. In the pynative trainer, dp × `local_batch_size` divides `global_batch_size`.
    """
    degrees, batch = launch.degrees, launch.batch
    if not launch.is_graph:
        if batch.size != (size := launch.config.count(keys.GLOBAL_BATCH)):
            yield Unmet(keys.GLOBAL_BATCH, f"{size} is not a multiple of {_unit(launch)}")
    elif degrees.folds_back and batch.micro_count < 2 * degrees.pp:
        message = f"zero_bubble_v needs 2 micro-batches for each of the {degrees.pp} stages"
        yield Unmet(keys.MICRO_BATCHES, message, f"make it at least {2 * degrees.pp}")
    elif degrees.pp > 1 and batch.micro_count == 1:
        message = f"{degrees.pp} stages need more than 1 micro-batch"
        yield Unmet(keys.MICRO_BATCHES, message, f"make it at least {degrees.pp}")


@rule("JOB010", *GRAPH, is_fatal=False)
def few_micro_batches(launch: Launch) -> Iterator[Unmet]:
    """There are fewer micro-batches than pipeline stages.

    The job passes MindSpore's parallel pass, but may fail later, and its stages mostly wait.
    """
    if 1 < (count := launch.batch.micro_count) < (pp := launch.degrees.pp):
        message = f"{count} micro-batches cannot fill {pp} stages"
        yield Unmet(
            keys.MICRO_BATCHES, message, f"make it at least {pp}", actual=count, expected=pp
        )


@rule("JOB011", *GRAPH)
def dataset_strategy_against_dp(launch: Launch) -> Iterator[Unmet]:
    """A row of `dataset_strategy` does not start with dp.

    An anchor such as `*dp` holds only within one file, so a base keeps its own dp there.
    """
    key, dp = keys.DATASET_STRATEGY, launch.degrees.dp
    rows = launch.config.get(key)
    if not launch.is_parallel or rows in (None, "full_batch"):
        return
    # Earlier releases ignore the key under `full_batch`, and take a name for it.
    is_fatal = launch.is_current or not (launch.config.get(keys.FULL_BATCH) or type(rows) is str)
    if not (rows and isinstance(rows, list) and all(isinstance(x, list) and x for x in rows)):
        yield Unmet(key, f"expected a list of rows, as in [[{dp}, 1]]", is_fatal=is_fatal)
    elif wrong := [row[0] for row in rows if row[0] != dp]:
        message = f"a row starts with {wrong[0]!r:.20}, but dp is {dp}"
        changes = {key: [[dp, *row[1:]] for row in rows]}
        actual = wrong[0] if type(wrong[0]) is int else None
        yield Unmet(key, message, f"start each row with {dp}", changes, is_fatal, actual, dp)


@rule("JOB018", "pynative")
def ramp_against_degrees(launch: Launch) -> Iterator[Unmet]:
    """`rampup_batch_size` goes through a batch that cannot be dealt, or misses its end.

    Its increments lead from its first batch to `global_batch_size`, and dp × `local_batch_size`
    divides every batch on the way.
    """
    ramp, batch = read_ramp(launch.config), launch.batch
    if ramp is None:
        return
    if not ramp or ramp[-1] != ramp.stop - 1:
        message = f"steps of {ramp.step} from {ramp.start} never reach {ramp.stop - 1}"
        yield Unmet(keys.BATCH_RAMP, message)
    elif odd := [size for size in ramp[:2] if size % (batch.dp * batch.micro_size)]:
        yield Unmet(keys.BATCH_RAMP, f"its batch of {odd[0]} is not a multiple of {_unit(launch)}")


@rule("JOB024", *GRAPH)
def sink_mode_off(launch: Launch) -> Iterator[Unmet]:
    """`sink_mode` is off where the trainer needs it.

    A parallel job compiles before it loads weights, and compiles only in sink mode. Broadcasting
    the data by `dataset_broadcast_opt_level` needs it too.
    """
    config = launch.config
    if config.switch(keys.SINK_MODE, default=True):
        return
    changes: keys.Keys = {keys.SINK_MODE: True, keys.SINK_SIZE: 1}
    is_compiled = config.get("context.mode") not in (1, "PYNATIVE_MODE")
    if launch.is_parallel and is_compiled and launch.job.load_path:
        message = "a parallel job that loads weights needs it"
        changes = {keys.PARALLEL_MODE: MANUAL_MODE} if _runs_alone(launch) else changes
        yield Unmet(keys.SINK_MODE, message, "", changes, launch.is_current)
    elif config.get("context.dataset_broadcast_opt_level"):
        message = "dataset_broadcast_opt_level needs it"
        yield Unmet(keys.SINK_MODE, message, "", changes, launch.is_current)


def _runs_alone(launch: Launch) -> bool:
    """Whether the job trains the same without the parallel compiler."""
    dispatcher = launch.config.get(f"{launch.key('model')}.moe_token_dispatcher_type")
    counts = launch.degrees.devices, launch.batch.micro_count, launch.batch.copies
    return counts == (1, 1, 1) and dispatcher in (None, "alltoall")


def _unit(launch: Launch) -> str:
    dp = launch.degrees.dp if launch.knows_dp else "dp"
    return f"dp × local_batch_size = {dp} × {launch.batch.micro_size}"
