"""Hugging Face import and export against `cp -r`, and against MindFormers' own import."""

import argparse
import json
import math
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import stratckpt
from benchmarks.measure import STRATCKPT
from benchmarks.race import race

SIZES = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
CONFIGS = {
    "qwen3_moe": {
        **SIZES,
        "num_hidden_layers": 2,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "vocab_size": 4096,
    },
    "qwen3": {**SIZES, "num_hidden_layers": 20, "intermediate_size": 6144, "vocab_size": 32768},
}


def shapes_of(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    q, kv = (config[key] * head for key in ("num_attention_heads", "num_key_value_heads"))
    layer = {f"self_attn.{x}_proj": (n, hidden) for x, n in zip("qkv", (q, kv, kv), strict=True)}
    layer |= {
        "self_attn.o_proj": (hidden, q),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
    }
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,))
    experts = config.get("num_experts", 0)
    ffn = config["moe_intermediate_size" if experts else "intermediate_size"]
    for mlp in [f"mlp.experts.{e}" for e in range(experts)] or ["mlp"]:
        layer |= dict.fromkeys([f"{mlp}.gate_proj", f"{mlp}.up_proj"], (ffn, hidden))
        layer[f"{mlp}.down_proj"] = hidden, ffn
    layer |= {"mlp.gate": (experts, hidden)} if experts else {}
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], hidden))
    shapes["model.norm"] = (hidden,)
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in sorted(shapes.items())}


def save_model(folder, model_type):
    """One bfloat16 file of random finite values."""
    config = {**CONFIGS[model_type], "model_type": model_type, "torch_dtype": "bfloat16"}
    shapes, header, size = shapes_of(config), {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        span = [size, size := size + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": dict.fromkeys(shapes, "model.safetensors")})
    )
    dice = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            file.write(dice.integers(0, 0x4000, shape, "<u2").tobytes())
    return folder


def compare(model_type, folder, arguments):
    model, run, output = save_model(folder / "model", model_type), folder / "run", folder / "output"
    degrees = ["--dp", 4, "--ep", 4] if model_type == "qwen3_moe" else ["--mp", 2]
    importing = [*STRATCKPT, "reshard", model, "--names", "mindformers", *degrees]
    importing += ["--opt-shard", "full", "-o"]
    tools = {"stratckpt": [*importing, output]}
    if arguments.mindformers:
        script = Path(__file__).with_name("import_in_mindformers.py")
        tools["MindFormers"] = [arguments.mindformers, script, model, output]
    race(
        f"{model_type} in, {' '.join(map(str, degrees))}",
        model,
        output,
        tools,
        rounds=arguments.rounds,
    )
    subprocess.run([*map(str, importing), run], check=True, stdout=subprocess.DEVNULL)
    tools = {"stratckpt": [*STRATCKPT, "reshard", run, "--as", "huggingface", "-o", output]}

    def is_exact(_):
        return stratckpt.diff_values(model, output).equal

    return race(f"{model_type} out", run, output, tools, rounds=arguments.rounds, is_exact=is_exact)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to put 10 GB of files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mindformers", metavar="PYTHON", help="an interpreter that has it")
    arguments = parser.parse_args()
    print(f"on {os.cpu_count()} cores")
    exact = []
    for model_type in CONFIGS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            exact.append(compare(model_type, Path(name), arguments))
    raise SystemExit(0 if all(exact) else "the model did not come back as it was")


if __name__ == "__main__":
    main()
