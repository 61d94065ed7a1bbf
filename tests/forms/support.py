"""Runs of several launches, as the trainers and `resume` leave them."""

import json

import numpy as np

import stratckpt
from stratckpt.forms.launches import Launch, SaveId, launch_folder
from tests import naive
from tests.naive import Cut

BATCH = 8


def counters(step, batch=BATCH):
    return {
        "epoch_num": np.array(1),
        "step_num": np.array(step),
        "global_step": np.array([step], "<i4"),
        "loss_scale": np.array(1, "<f4"),
        "global_batch_size": np.array(batch),
    }


def weights(value):
    """Every element of `w` is `value`, which so shows what save was read."""
    return {"w": np.full((8, 4), value, "<f4"), "moments.w": np.ones((8, 4), "<f4")}


def save_ranks(run, step, value=None, *, ranks=2, restart=0, named=None, batch=BATCH, prefix="m"):
    """One save in rank folders. `restart` may be a list, with each rank's own number."""
    cut = Cut((ranks,), (0, -1))
    stage = {"w": cut, "moments.w": cut}
    paths = []
    for rank, held in enumerate(naive.slices(weights(step if value is None else value), stage)):
        naive.save_strategy(run / f"strategy/ckpt_strategy_rank_{rank}.ckpt", stage)
        number = restart[rank] if isinstance(restart, list) else restart
        name = f"{prefix}_rank_{rank}{f'_{number}' * bool(number)}-1_{named or step}.safetensors"
        paths.append(
            naive.save(run / f"checkpoint/rank_{rank}/{name}", held | counters(step, batch))
        )
        meta = {"last_epoch": 1, "last_step": named or step, "last_ckpt_file": name}
        paths[-1].with_name("meta.json").write_text(json.dumps(meta))
    return paths


def save_iteration(run, step, value=None, *, batch=BATCH, is_tracked=True):
    """One device's save in Checkpoint 2.0."""
    folder = run / f"checkpoint/iteration_{step:08d}"
    tensors = weights(step if value is None else value)
    paths = [
        naive.save(folder / f"m-{kind}-0000000-0000001.safetensors", {name: tensors[name]})
        for kind, name in (("model", "w"), ("opt", "moments.w"))
    ]
    common = {name: count.item() for name, count in counters(step, batch).items()}
    (folder / "common.json").write_text(json.dumps(common))
    if is_tracked:
        (folder.parent / "latest_checkpointed_iteration.txt").write_text(str(step))
    return paths


def launch(run, number, step=None, *, is_rollback=False, copies=False, has_job=True):
    """Prepare a launch that goes on from a global step, or afresh. Returns its folder."""
    folder, loaded, load_path = launch_folder(run, number), None, ""
    if step is not None:
        [row, *_] = sorted(
            (x for x in stratckpt.list_steps(run) if x.global_step == step and x.whole),
            key=lambda x: x.abandoned,
        )
        loaded, load_path = SaveId(row.name, step, row.samples), row.path.resolve()
        if copies:
            reading = stratckpt.Reading(step=row.name)
            stratckpt.reshard(run, folder / "start", form="safetensors", reading=reading)
            load_path = folder.resolve() / "start/checkpoint"
    folder.mkdir(parents=True, exist_ok=True)
    if has_job:
        job = f"parallel_config: {{data_parallel: 2}}\nload_checkpoint: '{load_path}'\n"
        (folder / "job.yaml").write_text(job)
    record = Launch(loaded=loaded, devices=2, is_rollback=is_rollback)
    (folder / "launch.json").write_bytes(record.encoded())
    return folder


def value_of(run, **reading):
    """The value in the save that a command reads."""
    with stratckpt.open(run, reading=stratckpt.Reading(**reading)) as tensors:
        [value] = set(tensors["w"][:].flat)
    return value
