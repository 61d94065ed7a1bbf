import json
import os
import shutil

import yaml

from tests import naive
from tests.support import DATA

PAIRS = DATA / "huggingface"
MINDFORMERS_KEYS = PAIRS / "mindformers_keys.json"
TRANSFORMERS = os.environ.get("STRATCKPT_TRANSFORMERS")
"""A Python interpreter that has torch and transformers."""
BOTH_WAYS = """qwen3 qwen3_tied qwen3_moe deepseek_v3 deepseek_v3_concat llama llama_concat
    qwen2""".split()
ONE_WAY = "deepseek_v3_fp8"
DEFAULT_ORDER = "--fused-fixed", "*"
NAMES = "--names", "mindformers"
ABSENT = object()
"""For `job`: a key to leave out."""


def options_of(pair):
    options = json.loads((PAIRS / pair / "mindformers.json").read_text())["options"]
    return ["--names", "mindformers", *(f"--model-option={k}={v}" for k, v in options.items())]


def ours(pair):
    return naive.load(PAIRS / pair / "mindformers.safetensors")


def theirs(pair):
    return naive.load(PAIRS / pair / "hf" / "model.safetensors")


def in_folder(folder):
    return {n: one for path in folder.glob("*.safetensors") for n, one in naive.load(path).items()}


def altered(pair, folder, tensors=None, **keys):
    """A copy of a Hugging Face model with other tensors or config keys. None removes either."""
    folder = shutil.copytree(PAIRS / pair / "hf", folder / "altered")
    config = json.loads((folder / "config.json").read_text()) | keys
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not None})
    )
    if tensors:
        changed = {name: one for name, one in (theirs(pair) | tensors).items() if one is not None}
        naive.save(folder / "model.safetensors", changed)
    return folder


def export(source, pair, out, *options):
    return (
        "reshard",
        source,
        "--as",
        "huggingface",
        "--model",
        PAIRS / pair / "hf",
        "-o",
        out,
        *options,
    )


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def job(folder, pair, text="", **keys):
    """A graph job for a pair's model, on one device unless `text` says otherwise."""
    config = config_in(PAIRS / pair / "hf")
    config.pop("qk_head_dim", None)
    if "num_local_experts" in config:
        config |= {"num_experts": config.pop("num_local_experts"), "routed_scaling_factor": 1.0}
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "params_dtype": "float32"}
    config |= json.loads((PAIRS / pair / "mindformers.json").read_text())["options"]
    config |= {"qk_layernorm": True, "rotary_scaling_factor": 1} if "deepseek" in pair else {}
    config = {key: value for key, value in (config | keys).items() if value is not ABSENT}
    path = folder / "job.yaml"
    text = text or "parallel_config: {data_parallel: 1}"
    path.write_text(
        f"use_legacy: false\n{text}\n" + yaml.safe_dump({"model": {"model_config": config}})
    )
    return path
