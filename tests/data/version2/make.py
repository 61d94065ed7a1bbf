"""make.py PROGRAM: write this folder with the `stratckpt` of 3c97b73, whose format is version 2."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[2]))
from tests import naive  # noqa: E402

JOB = """\
use_parallel: True
use_legacy: False
load_ckpt_format: safetensors
runner_config:
  batch_size: 1
  gradient_accumulation_steps: 4
parallel_config:
  data_parallel: 1
  model_parallel: 2
model:
  model_config:
    model_type: qwen3
    vocab_size: 8
    hidden_size: 4
    intermediate_size: 4
    num_hidden_layers: 1
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 2
    max_position_embeddings: 64
    rms_norm_eps: 1.0e-6
    rope_theta: 10000
    params_dtype: float32
    use_contiguous_weight_layout_attention: False
    use_interleaved_weight_layout_mlp: True
"""
LAYER = {
    "input_layernorm": (4,),
    "pre_mlp_layernorm": (4,),
    "mlp.linear_fc1": (8, 4),
    "mlp.linear_fc2": (4, 4),
    "self_attention.linear_qkv": (16, 4),
    "self_attention.linear_proj": (4, 8),
    "self_attention.q_layernorm": (2,),
    "self_attention.k_layernorm": (2,),
}
SHAPES = {
    "embedding.word_embeddings": (8, 4),
    "output_layer": (8, 4),
    "decoder.final_layernorm": (4,),
    **{f"decoder.layers.0.{name}": shape for name, shape in LAYER.items()},
}
RESHARD = "reshard source --config train.yaml"
COMMANDS = {
    "ckpt": f"{RESHARD} --dp 2 --mp 1 --as ckpt",
    "safetensors": f"{RESHARD} --dp 2 --mp 1",
    "checkpoint2": f"{RESHARD} --dp 2 --mp 1 --as checkpoint2",
    "unified": f"{RESHARD} --mp 1 --as unified",
    "huggingface": f"{RESHARD} --as huggingface --part-size 512",
}
UNFINISHED = {
    "unfinished_safetensors": COMMANDS["safetensors"],
    "unfinished_checkpoint2": COMMANDS["checkpoint2"],
    "unfinished_huggingface": COMMANDS["huggingface"],
    "unfinished_cast": f"{RESHARD} --mp 2 --no-optimizer --dtype bfloat16",
}
"""Each was given `--ranks 0`."""


def tensors():
    names = [
        (f"{kind}{name}.weight", shape)
        for kind in ("", "adam_m.", "adam_v.")
        for name, shape in SHAPES.items()
    ]
    found = {name: naive.counting(*shape, start=70 * n) for n, (name, shape) in enumerate(names)}
    counters = {"epoch_num": 1, "step_num": 10, "global_batch_size": 4}
    found |= {name: np.array(value) for name, value in counters.items()}
    return found | {"global_step": np.array([10], "<i4"), "loss_scale": np.array(1, "<f4")}


def main(folder):
    def version2(words):
        subprocess.run([sys.argv[1], *words.split()], cwd=folder, check=True)

    (folder / "train.yaml").write_text(JOB)
    naive.save(whole := folder / "whole.safetensors", tensors())
    version2(f"reshard {whole.name} --fused-fixed * --to train.yaml -o source")
    shutil.rmtree(folder / "source/.stratckpt-record")  # Training would have saved neither.
    (folder / "source/job.yaml").unlink()
    whole.unlink()
    for name, words in COMMANDS.items():
        version2(f"{words} -o {name}")
    for name, words in UNFINISHED.items():
        version2(f"{words} -o {name} --ranks 0")
    for path in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
        path.write_text(path.read_text().replace(str(folder), "/runs"))
    (folder / "commands.json").write_text(json.dumps(COMMANDS | UNFINISHED, indent=1) + "\n")
    shutil.copytree(folder, HERE, dirs_exist_ok=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name).resolve())
