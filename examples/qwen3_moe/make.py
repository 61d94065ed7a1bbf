"""Writes `output`: random weights and optimizer state for job.yaml, as if saved at step 120."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

import stratckpt

folder = Path(__file__).parent
job, output = folder / "job.yaml", folder / "output"
draw = np.random.default_rng(0)
tensors = {
    prefix + one.name: draw.random(one.shape, np.float32)
    for one in stratckpt.describe(job).parameters
    for prefix in (["", "adam_m.", "adam_v."] if ".weight" in one.name else [""])
}
counters = dict.fromkeys(["epoch_num", "step_num", "global_step"], 120)
counters |= {"global_batch_size": 48, "loss_scale": 1}
shutil.rmtree(output, ignore_errors=True)
with TemporaryDirectory() as scratch:
    save_file(tensors, whole := Path(scratch, "tiny.safetensors"))
    reading = stratckpt.Reading(fused_fixed=["*"])
    stratckpt.reshard(
        whole, output, job, reading=reading, counters=counters, remove_redundancy=True
    )
shutil.rmtree(output / ".stratckpt-record")
(output / "job.yaml").unlink()
