"""FIT: how a job would not take up a save. LOS: what a command would lose on the way."""

from stratckpt.findings import Fault
from stratckpt.risks import Risk
from stratckpt.validation.registry import ERROR, fault_rule, register


def _refusal(risk: Risk, text: str) -> None:
    """The text of a refusal that `--accept` overrules. `validate` lists those that `fit` finds."""
    if risk.name in Fault.__members__:
        fault_rule(risk.value, Fault[risk.name], text)
    else:
        register(risk.value, risk.rule_name, ERROR, text)


_refusal(
    Risk.MISSING_WEIGHTS,
    """The job has weights that the save lacks.

    The loader leaves them at their initial values, and the job trains on. That is also so of the
    base model, if the save holds LoRA adapters alone.
    """,
)
_refusal(
    Risk.DROPPED_TENSORS,
    """The save has weights that the job has no place for.

    The loader skips them: an MTP layer, shared experts, or a head of its own where the job ties it
    to the embedding. `--exclude` leaves them out on purpose.
    """,
)
_refusal(
    Risk.OTHER_MODEL,
    """The job would compute another model with these weights.

    It has another rope, epsilon, number of heads, top-k, routing or attention scale, or keeps the
    weights in fewer bits. The sequence length is yours to choose.
    """,
)
_refusal(
    Risk.OTHER_OPTIMIZER,
    """The job's optimizer keeps other state than the save has.

    It would go on from the saved step with moments of zero. The plain and the fused AdamW differ
    only in names, which `reshard` translates.
    """,
)
_refusal(
    Risk.OTHER_ADAPTERS,
    """The job's LoRA adapters are not the save's.

    They have another rank, alpha or set of target modules, or only one side has any.
    """,
)
_refusal(
    Risk.OTHER_TRAINING,
    """The job has another global batch, learning rate or setting of its optimizer.

    More total steps are the same training. `reshard --to` takes the rates that a job states, so
    this is for `validate --resumes`: ignore it in a change that means to alter them.
    """,
)
_refusal(
    Risk.LOST_DATA_POSITION,
    """The job would not go on at the next sample of the same data.

    Its data has another seed, size or split; it streams, and each rank has its own place; or the
    trainer cannot start at that sample.
    """,
)
_refusal(
    Risk.GUESSED_LAYOUT,
    """Nothing settles how the new job cuts or places some weights.

    The job's YAML, or the strategy that it saves under `only_save_strategy`, does.
    """,
)
fault_rule(
    "FIT009",
    Fault.OTHER_SHAPES,
    """The job is for another model: it has other layers, or weights of other shapes.

    `--vocab` pads or trims a vocabulary.
    """,
)
fault_rule(
    "FIT010",
    Fault.OTHER_NAMES,
    """The job names the same weights, or the same optimizer state, otherwise.

    It is for the other trainer, fuses other weights, or has the other AdamW. `reshard --to`
    translates all three.
    """,
)
fault_rule(
    "FIT011",
    Fault.OTHER_ROW_ORDER,
    """The job reads the rows of fused weights in another order.

    No loader moves rows, not even one that reshards. `reshard --to` does.
    """,
)
fault_rule(
    "FIT012",
    Fault.OTHER_LAYOUTS,
    """The job's ranks hold other shards than the save's, and it does not reshard as it loads.

    Checkpoint 2.0 always does, and rank folders do under `auto_trans_ckpt`.
    """,
)
fault_rule(
    "FIT013",
    Fault.NOT_LOADED,
    """The job does not go on from this save.

    Its load path leads elsewhere, it asks for another form, or it loads the weights alone. A
    relative path is taken from the working folder.
    """,
)
fault_rule(
    "FIT014",
    Fault.NOTHING_LEFT,
    """The job has fewer steps in all than the save has trained.

    It would stop at once, or train past the end of its schedule.
    """,
)
fault_rule(
    "FIT015",
    Fault.UNKNOWN_FIT,
    """Nothing shows the model that a save was trained as, or the order of its fused rows.

    The YAML that saved it does. Give it with --config, or keep it beside the run.
    """,
)
_refusal(
    Risk.UNSTATED_KEY,
    """A key changes the model or the training, and the output has no way to state it.

    That is so of config.json in an export, and of the other trainer's YAML under `--trainer`.
    """,
)
_refusal(
    Risk.TRAINED_ROWS,
    """`--vocab` would drop rows that were trained.

    Rows of zeros may go, and so may the padding above the vocabulary of `--model`.
    """,
)
_refusal(
    Risk.LOST_SIDE_FILES,
    """The save has files or figures that a resume reads, and the output has no place for them.

    Among them are a LoRA manifest, the state of streaming data, and `consumed_samples`.
    """,
)
_refusal(
    Risk.LOST_LAYOUTS,
    """The other encoding cannot hold all of a strategy file.

    Protobuf lacks operators' layouts, JSON holds one operator of each name and flattens nested
    maps, and neither keeps fields of a later MindSpore.
    """,
)
_refusal(
    Risk.LOST_ROW_IDS,
    """A manual split gives rows other ids than their numbers, and the output does not.

    The rows keep their order, so a lookup by id would get other rows.
    """,
)
