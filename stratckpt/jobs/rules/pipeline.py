"""Rules on pipelines: their layers, their scheduler, and what is listed for each stage."""

from collections.abc import Iterator

from stratckpt.jobs import keys, recompute
from stratckpt.jobs.degrees import FOLDING_SCHEDULER, read_chunks
from stratckpt.jobs.loading import CHECKPOINT2, misloads_fused_state
from stratckpt.jobs.parallelism import Parallelism, StagingError, offset_rows
from stratckpt.jobs.rules.registry import GRAPH, Launch, Unmet, rule

_PLAIN = "1f1b"
_SCHEDULERS = {
    "graph": (_PLAIN, "gpipe", "seqpipe", "seqvpp", "seqsmartvpp", FOLDING_SCHEDULER),
    "pynative": (_PLAIN, "gpipe", "interleaved_1f1b"),
}


@rule("JOB008")
def layers_against_stages(launch: Launch) -> Iterator[Unmet]:
    """`offset` or `pipeline_parallel_layers_per_stage` does not deal out the model's layers.

    With its MTP layers, it has at least one for each of the pp × interleave chunks. Each chunk gets
    an equal share plus its offset, so the offsets add up to the layers left over. Only the first
    and the last chunk may be empty. Only legacy models deal out MTP layers in this way.
    """
    degrees, layers, key = launch.degrees, launch.counts.layers, launch.key("chunks")
    chunks = degrees.pp * degrees.interleave
    mtp_layers = launch.size("num_nextn_predict_layers")
    # Legacy models with experts deal out their layers in ways of their own.
    is_fatal = launch.is_current or not launch.counts.experts
    if layers and layers + mtp_layers < chunks:
        message = f"{layers} layers are too few for pp × interleave = {chunks} chunks"
        yield Unmet(launch.key("pp"), message, is_fatal=is_fatal)
        return
    section, _, name = key.rpartition(".")
    if (launch.is_graph or degrees.pp > 1) and launch.config.section(section).get(name, 0) is None:
        even = 0 if launch.is_graph else "auto"
        yield Unmet(key, "it cannot be null", "", {key: even}, launch.is_current)
    try:
        if layers:
            read_chunks(launch.config, degrees, layers + mtp_layers * (launch.kind == "legacy"))
        if launch.is_graph and degrees.pp > 1:
            offset_rows(launch.config.get(key, 0), degrees.pp, degrees.interleave)
    except StagingError as error:
        yield Unmet(key, error.message, error.hint, is_fatal=is_fatal)


@rule("JOB016")
def unfit_scheduler(launch: Launch) -> Iterator[Unmet]:
    """The pipeline's scheduler is missing, unknown, or not for these stages.

    `pipeline_config` needs both its keys, and takes only `1f1b` without interleaving. `seqvpp`
    needs a split sequence, and `zero_bubble_v` two rounds of at least two stages. The pynative
    trainer's `interleaved_1f1b` needs interleaving, and its pipelines cannot swap.
    """
    config, key, known = launch.config, launch.key("scheduler"), _SCHEDULERS[launch.job.trainer]
    if not launch.is_graph and launch.degrees.pp > 1:
        name = str(config.get(key) or _PLAIN).lower()
        if name not in known:
            yield Unmet(key, f"expected one of {', '.join(known)}")
        elif name == "interleaved_1f1b" and launch.degrees.interleave == 1:
            yield Unmet(key, f"{name} needs interleaving", changes={key: _PLAIN})
        if config.get("swap.enable"):
            yield Unmet("swap.enable", "a pipeline cannot swap activations", "set it to False")
    elif launch.is_parallel and config.get(keys.PIPELINE) is not None:
        if config.get(keys.INTERLEAVES) is None:
            yield Unmet(keys.INTERLEAVES, "MindSpore needs it", changes={keys.INTERLEAVES: False})
        if config.get(key, _PLAIN) not in known:
            yield Unmet(key, f"expected one of {', '.join(known)}")
        elif reason := _graph_misfit(launch, config.get(key)):
            is_fatal = launch.is_current or config.get(key) != "seqvpp"
            yield Unmet(key, reason, changes={key: _PLAIN} if is_fatal else {}, is_fatal=is_fatal)


@rule("JOB032", *GRAPH)
def fused_state_in_stages(launch: Launch) -> Iterator[Unmet]:
    """A pipeline with the fused AdamW resumes from Checkpoint 2.0.

    If any weight is cut, the last stage fails to load the other stages' moments. Rank folders load.
    """
    job = launch.job
    is_resume = job.loading == CHECKPOINT2 and job.load_path and job.resumes
    if is_resume and misloads_fused_state(launch.config, launch.degrees):
        message = "a pipeline cannot load this optimizer's state from Checkpoint 2.0"
        yield Unmet(
            keys.FUSED_OPTIMIZER[0], message, "reshard --as safetensors, or set it to False"
        )


def _graph_misfit(launch: Launch, name: str | None) -> str | None:
    if name is None:
        return "MindSpore needs it"
    if name != _PLAIN and not launch.config.switch(keys.INTERLEAVES):
        return f"{name} needs pipeline_interleave"
    if name == "seqvpp" and launch.config.count(keys.SEQUENCE_SPLITS) == 1:
        return f"{name} needs a seq_split_num above 1"
    if name == FOLDING_SCHEDULER and not launch.degrees.folds_back:
        return f"{name} needs at least 2 stages, and a pp_interleave_num of 2"
    return None


@rule("JOB017", *GRAPH)
def recompute_against_stages(launch: Launch) -> Iterator[Unmet]:
    """A list in `recompute_config` is for other stages.

    A flat list has at most a count for each stage. A nested one has a row for each round of
    interleaving, each with a count for every stage, and `zero_bubble_v` needs it nested.
    """
    for key, value in recompute.settings(launch.config):
        for counts in recompute.count_lists(value):
            if reason := recompute.misfit(counts, launch.degrees):
                changes = {key: recompute.redealt(value, Parallelism(), launch.degrees)}
                is_fatal = launch.is_current or recompute.is_flat(counts)
                yield Unmet(key, reason, "list counts for these stages", changes, is_fatal)
                break
