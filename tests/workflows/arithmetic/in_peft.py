"""A script for an interpreter that has torch, transformers and peft.

It reads a JSON list of checks from its input, and prints for each the largest gap between two sets
of logits, as a share of the largest logit. A side is a file of `tokens` and `logits`, a model's
folder, or a list of a model's folder and an adapter's.
"""

import json
import sys
import warnings
from pathlib import Path


def loaded(side):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    folder, *adapter = side if isinstance(side, list) else [side]
    options = {
        "dtype": torch.float32,
        "output_loading_info": True,
        "experts_implementation": "eager",
    }
    if "quantization_config" in json.loads(Path(folder, "config.json").read_text()):
        options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not loading["missing_keys"] and not loading["mismatched_keys"], loading
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(model, *adapter).eval() if adapter else model


def gap(expected, found):
    import torch
    from safetensors.torch import load_file

    if str(expected).endswith(".safetensors"):
        tokens, logits = (load_file(expected)[name] for name in ("tokens", "logits"))
    else:
        tokens = torch.arange(3, 35).view(2, 16)
        logits = loaded(expected)(tokens).logits
    ours = loaded(found)(tokens.long()).logits.view(logits.shape)
    return ((ours - logits).abs().max() / logits.abs().max()).item()


if __name__ == "__main__":
    print(json.dumps([gap(*check) for check in json.load(sys.stdin)]))
