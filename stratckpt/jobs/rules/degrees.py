"""Rules on how the degrees fit the devices and each other."""

from collections.abc import Iterator
from dataclasses import replace

from stratckpt.core.devices import CLUSTER_SIZES, is_cluster_size
from stratckpt.jobs import constraints, keys
from stratckpt.jobs.constraints import with_fitting_shards
from stratckpt.jobs.degrees import cuts_nothing
from stratckpt.jobs.rules.registry import GRAPH, Launch, Unmet, rule

_GROUPED_DISPATCHERS = {"mcore": "alltoall_deredundency", "pynative": "alltoall_deredundancy"}


@rule("JOB004")
def degrees_against_devices(launch: Launch) -> Iterator[Unmet]:
    """The degrees do not multiply to the number of devices that --devices gives.

    dp × cp × mp × pp is the device count. ep adds no devices.
    """
    if launch.devices not in (None, launch.degrees.devices):
        for one in filter(None, [launch.job.device_problem(launch.devices)]):
            yield Unmet(one.item, one.message, one.hint, actual=one.actual, expected=one.expected)


@rule("JOB007")
def uneven_groups(launch: Launch) -> Iterator[Unmet]:
    """Expert or FSDP groups do not fit into a stage's devices.

    In the graph trainer ep divides dp × mp, and cp counts only for legacy models. In the pynative
    trainer it divides the FSDP degree × mp, which is known only with --devices.
    """
    degrees = launch.degrees
    if launch.kind == "legacy":
        degrees = replace(degrees, dp=degrees.replicas, cp=1)
    # A legacy model without experts ignores ep.
    if launch.knows_dp and (launch.is_current or launch.counts.experts):
        yield from launch.unmet(constraints.uneven_groups(degrees))


@rule("JOB014", *GRAPH)
def doubtful_device_count(launch: Launch) -> Iterator[Unmet]:
    """The degrees need a number of devices that MindSpore does not run on, or are switched off.

    With `use_parallel: False` the graph trainer ignores them. A launcher may override that key, so
    it is only a warning, as is all that depends on those degrees.
    """
    job, devices = launch.job, launch.degrees.devices
    if job.config.get(keys.USE_PARALLEL) is False and not cuts_nothing(job.config):
        stated = job.stated.devices
        if stated > 1 and launch.devices != stated:
            message = f"it is off, so the degrees for {stated} devices have no effect"
            yield Unmet(keys.USE_PARALLEL, message, is_fatal=False)
    if launch.is_parallel and not is_cluster_size(devices):
        message = f"MindSpore 2.10 runs on {CLUSTER_SIZES} devices, not {devices}"
        yield Unmet(launch.key("degrees"), message)


@rule("JOB019", *GRAPH)
def shards_against_devices(launch: Launch) -> Iterator[Unmet]:
    """`optimizer_weight_shard_size` is above the number of devices.

    MindSpore refuses that, though it takes a size above a weight's replicas. -1 means all of them.
    """
    devices = launch.degrees.devices
    for key in (launch.key("opt_shard"), keys.OLD_SHARD_SIZE) if launch.is_parallel else ():
        if (size := launch.config.count(key, -1, least=-1)) > devices:
            message = f"{size} optimizer shards are more than the {devices} devices"
            yield Unmet(key, message, "", {key: -1}, launch.is_current, size, devices)


@rule("JOB020")
def unfit_for_muon(launch: Launch) -> Iterator[Unmet]:
    """Muon cannot train this model, or not with these optimizer shards.

    It needs an MCore model with latent attention. Under the graph trainer's optimizer sharding,
    `optimizer_weight_shard_size` is stated, is at most dp, and times ep divides the experts.
    """
    if not launch.job.uses_muon:
        return
    weights = launch.model.family.attention if launch.model else ()
    is_ordinary = any("kv_heads" in (weight.groups or "") for weight in weights)
    if launch.kind == "legacy" or is_ordinary:
        yield Unmet(keys.OPTIMIZER_TYPE, "Muon trains only MCore models with latent attention")
    elif launch.is_parallel:
        for unmet in launch.unmet(constraints.muon_shards(launch.degrees, launch.counts)):
            size = with_fitting_shards(launch.degrees, launch.counts, uses_muon=True).opt_shard
            off = f"set {keys.SHARDS_OPTIMIZER} to False"
            yield replace(unmet, hint=off if size == "off" else f"set it to {size}")


@rule("JOB022", "mcore", "pynative")
def dispatcher_against_ep(launch: Launch) -> Iterator[Unmet]:
    """The dispatcher that saves traffic between nodes has an ep below `npu_nums_per_device`.

    `alltoall` sends the same tokens to the same experts, and takes any ep.
    """
    key, ep = launch.key("dispatcher"), launch.degrees.ep
    if launch.config.get(key) == _GROUPED_DISPATCHERS[launch.kind]:
        least = launch.config.count(launch.key("node_devices"), 8)
        if ep < least:
            message = f"it needs an ep of at least npu_nums_per_device = {least}, not {ep}"
            yield Unmet(key, message, changes={key: "alltoall"})
