"""A run as training leaves it: strategy/ and checkpoint/rank_N/."""

from collections.abc import Iterator

import orjson

from stratckpt.checkpoint.model import Checkpoint, Step
from stratckpt.forms.saves import META_FILE, WEIGHTS_FOLDER
from stratckpt.planning.plan import OutputFile, Plan, Task, contents_for
from stratckpt.planning.targeting import Assignment
from stratckpt.strategy.loading import STRATEGY_FOLDER
from stratckpt.strategy.protobuf import encode_strategy
from stratckpt.weights.index import WeightFormat
from stratckpt.weights.safetensors import REDUNDANCY_KEY


def plan_ranks(source: Checkpoint, assignment: Assignment, file_format: WeightFormat) -> Plan:
    target = assignment.strategy
    strategies = {n: encode_strategy(stage.as_file()) for n, stage in target.stages.items()}
    step = source.step or Step(0, 0)  # MindFormers' lookup needs one in the name.
    tasks = []
    for stage, rank, file in rank_files(source, assignment, file_format):
        name = f"{source.prefix}_rank_{rank}-{step}.{file_format}"
        folder = f"{WEIGHTS_FOLDER}/rank_{rank}"
        meta = {"last_epoch": step.epoch, "last_step": step.step, "last_ckpt_file": name}
        documents = {_strategy_name(rank): strategies[stage]} if strategies else {}
        documents[f"{folder}/{META_FILE}"] = orjson.dumps(meta)
        tasks.append(Task(rank, (file._replace(name=f"{folder}/{name}"),), documents, stage))
    return Plan(tasks, {_strategy_name(target.ranks(n)[0]): data for n, data in strategies.items()})


def rank_files(
    source: Checkpoint, assignment: Assignment, file_format: WeightFormat
) -> Iterator[tuple[int, int, OutputFile]]:
    """Each target rank's stage, number and file, which is yet to be named."""
    for stage, entries in assignment.entries.items():
        contents = contents_for(source, file_format, entries, metadata={REDUNDANCY_KEY: "False"})
        for local_rank, rank in enumerate(assignment.strategy.ranks(stage)):
            yield stage, rank, OutputFile("", contents, local_rank)


def _strategy_name(rank: int) -> str:
    return f"{STRATEGY_FOLDER}/ckpt_strategy_rank_{rank}.ckpt"
