"""A reshard's plan or outcome, and how to resume from it."""

import json

from stratckpt.forms.opening import form_named
from stratckpt.report.console import say, say_lines, say_table, styled
from stratckpt.report.written import print_derivation
from stratckpt.results import Resharded
from stratckpt.storage.location import locate
from stratckpt.text import byte_size, counted, numbered, ranges


def print_resharded(result: Resharded) -> None:
    print_derivation(result.derivation)
    unit = "part" if result.form == "unified" else "rank"
    step = f"step {result.step}, " if result.step else ""
    size = byte_size(result.bytes)
    what = f"{step}{counted(result.tensors, 'tensor')}, {counted(len(result.ranks), unit)}, {size}"
    if result.dry_run:
        rows = ((r.rank, byte_size(r.bytes), ranges(r.source_ranks, 8)) for r in result.ranks)
        say_table((unit, "bytes", "source ranks"), rows)
    if kept := [rank.rank for rank in result.ranks if rank.was_finished]:
        say(f"finished by an earlier command: {numbered(unit, kept)}")
    say("would write " if result.dry_run else "wrote ", (str(result.output), "bold"), f": {what}")
    if result.dry_run and result.free_bytes is not None:
        needed = sum(rank.bytes for rank in result.ranks if not rank.was_finished)
        shortfall = ", which is too little" * (needed > result.free_bytes)
        say(f"free disk: {byte_size(result.free_bytes)}", (shortfall, "bold red"))
    elif result.awaited_ranks:
        say(f"the output is whole once it also has {numbered(unit, result.awaited_ranks)}")
    elif not result.dry_run:
        say()
        say("To resume in MindFormers, set:" if result.step else "To load it in MindFormers, set:")
        say_lines(styled("  ", (line, "cyan")) for line in _yaml(result))


def _yaml(result: Resharded) -> list[str]:
    folder = form_named(result.form).load_path(locate(result.output))
    path, resumes = json.dumps(str(folder), ensure_ascii=False), result.step is not None
    if result.form == "checkpoint2":
        return ["checkpoint:", f"  load_path: {path}", "  no_load_optim: False"]
    lines = [
        f"load_checkpoint: {path}",
        f"load_ckpt_format: {'ckpt' if result.form == 'ckpt' else 'safetensors'}",
        f"resume_training: {resumes}",
        f"auto_trans_ckpt: {result.form == 'unified'}",
        "remove_redundancy: False",
    ]
    if result.form == "unified":
        return lines
    setting = result.setting
    degrees = f"data_parallel: {setting.dp}, model_parallel: {setting.mp}"
    lines += [
        f"parallel_config: {{{degrees}, pipeline_stage: {setting.pp}}}",
        "parallel:",
        f"  enable_parallel_optimizer: {setting.opt_shard != 'off'}",
    ]
    if isinstance(setting.opt_shard, int):
        size = f"optimizer_weight_shard_size: {setting.opt_shard}"
        lines.append(f"  parallel_optimizer_config: {{{size}}}")
    return lines
