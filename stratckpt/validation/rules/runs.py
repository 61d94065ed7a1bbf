"""RUN and DAT: what the readers find in weights, and would stop `reshard`."""

from stratckpt.findings import Fault
from stratckpt.validation.registry import WARNING, fault_rule

fault_rule(
    "RUN001",
    Fault.MISSING_SHARDS,
    """No file holds some shard of a tensor.

    A run saved with remove_redundancy has each shard only once, which is enough.
    """,
)
fault_rule(
    "RUN002",
    Fault.SHARD_MISMATCH,
    """A shard does not have the shape or type that its layout implies.

    Nearly always the strategy is from another launch than the weights: each launch overwrites
    output/strategy.
    """,
)
fault_rule(
    "RUN003",
    Fault.EXTRA_RANKS,
    """There are weights of more ranks than the strategy covers.

    The last stage's strategy files are missing, or the strategy is a smaller job's.
    """,
)
fault_rule(
    "RUN004",
    Fault.LOST_RANKS,
    """A rank's weights are missing, but all its shards have replicas.

    Nothing is lost, and `reshard` can write the rank again. The job cannot resume until then.
    """,
)
fault_rule(
    "RUN005",
    Fault.MISSING_PARAMETER,
    """The strategy lists a parameter that no weight file has.

    Optimizer state and gradient accumulators may be absent.
    """,
)
fault_rule(
    "RUN006",
    Fault.UNLISTED_SLICE,
    """A tensor is sliced, but has no layout.

    By default MindSpore leaves frozen parameters out of the strategy, and then nothing says how
    to join their slices. The sign is that a sample of the ranks' copies differs.
    """,
)
fault_rule(
    "RUN007",
    Fault.MIXED_STEPS,
    """The ranks' files are not of one save.

    No step is on all ranks, their counters differ, or the folders hold several runs' files.
    """,
)
fault_rule(
    "RUN008",
    Fault.INCOMPLETE_STEP,
    """The latest save is cut short or unfinished, and an earlier one is whole.

    Training probably stopped while saving. The earlier step is the one that is checked, and the
    one that other commands read.
    """,
    WARNING,
)
fault_rule(
    "RUN009",
    Fault.UNFINISHED,
    """A folder is still being written, or its writer was stopped.

    The same `reshard` command carries on. A Checkpoint 2.0 folder is unfinished until it has
    latest_checkpointed_iteration.txt.
    """,
)
fault_rule(
    "RUN010",
    Fault.NO_STRATEGY,
    """Rank folders have no strategy beside them.

    Each file is then checked only by itself. Give --strategy to check how they fit together.
    """,
)
fault_rule(
    "RUN011",
    Fault.UNLIKE_RECORD,
    """A weight file is not the one that the folder's record lists.

    `reshard` and `convert` record each file's size and checksum. The size and a sample are always
    compared, and every byte with --deep. Saves that training has added are not in the record.
    """,
)
fault_rule(
    "RUN012",
    Fault.MIXED_OUTPUT,
    """A folder was put together from the outputs of commands that differ.

    Nodes wrote their ranks from different sources, or with different options.
    """,
)
fault_rule(
    "RUN013",
    Fault.DOUBTFUL_STEP,
    """A save's common.json is missing, or names another step than its folder or files do.

    A resume goes by common.json. One that disagrees was edited, or is from another save.
    """,
)
fault_rule(
    "RUN014",
    Fault.NO_TENSORS,
    """A checkpoint has no tensors at all.

    One empty file among a run's others, such as hyper_param.safetensors, is ordinary.
    """,
)
fault_rule(
    "RUN015",
    Fault.MISSING_PARTS,
    """File names show that some parts of a model are missing.

    A name such as model-00001-of-00003.safetensors says how many there are, even without an index.
    """,
)
fault_rule(
    "RUN016",
    Fault.INCOMPLETE_RANK,
    """A rank's file lacks tensors that its replicas have.

    The run was not saved with remove_redundancy, so on a resume that rank would keep their initial
    values. Nothing is lost, and `reshard` can write the rank again.
    """,
)
fault_rule(
    "RUN017",
    Fault.PARTIAL_OPTIMIZER_STATE,
    """Some of the optimizer's state is missing.

    A parameter has one of Adam's moments and not the other, or lacks state that the strategy lists
    and other parameters have. A save without any optimizer state passes.
    """,
)
fault_rule(
    "RUN018",
    Fault.STALE_META,
    """A rank's meta.json does not name one of its files.

    MindFormers resumes from no later a step than the earliest that any rank's meta.json names.
    """,
)
fault_rule(
    "RUN019",
    Fault.OTHER_JOB,
    """The job that --config names did not save this run or strategy.

    Its trainer, degrees, stages or model's sizes contradict the layouts. To learn whether a job
    would go on from the run, use `stratckpt validate JOB --resumes RUN`.
    """,
)
fault_rule(
    "RUN020",
    Fault.UNLIKE_CONFIG,
    """A Hugging Face model's tensors are not those that its config.json calls for.

    transformers makes up a missing one at random, and skips a spare one.
    """,
)
fault_rule(
    "DAT001",
    Fault.CHECKSUM,
    """A file's bytes do not match its checksum.

    Only files saved with crc_check have one.
    """,
)
fault_rule(
    "DAT002",
    Fault.REPLICAS_DIFFER,
    """Ranks that should hold the same shard hold different bytes.

    Either the strategy is not this run's, or a file is corrupt. Gradient accumulators, BatchNorm
    statistics and random state differ by nature, and pass.
    """,
)
fault_rule(
    "DAT003",
    Fault.TIED_COPIES_DIFFER,
    """Pipeline stages hold different values of a parameter that they share.

    The copies were not synchronised before saving, or are from different steps.
    """,
)
fault_rule(
    "DAT004",
    Fault.SAVED_WHOLE,
    """Shards that should differ are equal.

    The tensors were saved whole, as integrated_save does, or cut less often than the strategy
    says. Constant tensors pass.
    """,
)
fault_rule(
    "DAT005",
    Fault.NOT_FINITE,
    """A tensor holds NaN or infinity.

    Training had diverged by this step, so `reshard` writes no job for it. For a model that stores
    an infinite mask, ignore this rule, or accept it.
    """,
)
