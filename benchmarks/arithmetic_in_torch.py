"""The peers of `benchmarks.arithmetic`, for an interpreter that has torch, transformers and peft.

python arithmetic_in_torch.py merge OUTPUT BASE ADAPTER
python arithmetic_in_torch.py average OUTPUT MODEL...
python arithmetic_in_torch.py fp8 OUTPUT BASE
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "model.safetensors"


def merge(output, base, adapter):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(output)


def average(output, *models):
    """As Megatron-LM's and fairseq's scripts do it: a running sum of the whole model."""
    total = {name: one.float() for name, one in load_file(models[0] / WEIGHTS).items()}
    for model in models[1:]:
        for name, one in load_file(model / WEIGHTS).items():
            total[name] += one
    _save({name: total.pop(name).div_(len(models)).bfloat16() for name in list(total)}, output)


def fp8(output, base):
    """In plain torch, since transformers quantizes only on a GPU."""
    tensors = load_file(base / WEIGHTS)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        blocks = tensors[name].float().view(rows // 128, 128, columns // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = blocks.div_(scales).to(torch.float8_e4m3fn).view(rows, columns)
        tensors[f"{name}_scale_inv"] = scales.view(rows // 128, columns // 128)
    _save(tensors, output)


def _save(tensors, output):
    output.mkdir()
    save_file(tensors, output / WEIGHTS)


if __name__ == "__main__":
    {"merge": merge, "average": average, "fp8": fp8}[sys.argv[1]](*map(Path, sys.argv[2:]))
