"""Hugging Face import and export against `cp -r`, and against MindFormers' own import."""

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import stratckpt
from benchmarks.race import entrants, options, race_on_disk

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


def save_model(folder, model_type, scale, seed=0):
    """One bfloat16 file of random finite values."""
    config = {**CONFIGS[model_type], "model_type": model_type, "torch_dtype": "bfloat16"}
    config["num_hidden_layers"] = math.ceil(scale * config["num_hidden_layers"])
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
    dice = np.random.default_rng(seed)
    values = 0.02 * dice.standard_normal(2 * max(map(math.prod, shapes.values())), np.float32)
    pool = (values.view("<u4") >> 16).astype("<u2")
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            file.write(pool[dice.integers(len(pool) // 2) :][: math.prod(shape)])
    return folder


def compare(model_type, folder, arguments):
    model = save_model(folder / "model", model_type, arguments.scale)
    run, output, rounds = folder / "run", folder / "output", arguments.rounds
    degrees = ["--dp", 4, "--ep", 4] if model_type == "qwen3_moe" else ["--mp", 2]
    importing = ["reshard", model, "--names", "mindformers", *degrees, "--opt-shard", "full", "-o"]
    tools = entrants(arguments, *importing, output)
    if arguments.mindformers:
        script = Path(__file__).with_name("import_in_mindformers.py")
        tools["MindFormers"] = [arguments.mindformers, script, model, output]
    title = f"{model_type} in, {' '.join(map(str, degrees))}"
    race_on_disk(title, model, output, tools, rounds=rounds)
    # A peer may be an older release, which cannot read what this one writes.
    *_, command = entrants(arguments, *importing, run).values()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return race_on_disk(
        f"{model_type} out",
        run,
        output,
        entrants(arguments, "reshard", run, "--as", "huggingface", "-o", output),
        rounds=rounds,
        is_exact=lambda: stratckpt.diff_values(model, output).equal,
    )


def main():
    parser = options(__doc__, list(CONFIGS), rounds=9)
    parser.add_argument("--scale", type=float, default=1, help="times the layers, and the 2.5 GB")
    parser.add_argument("--mindformers", metavar="PYTHON", help="an interpreter that has it")
    arguments = parser.parse_args()
    print(f"on {os.cpu_count()} cores")
    exact = []
    for model_type in arguments.cases or CONFIGS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            exact.append(compare(model_type, Path(name), arguments))
    raise SystemExit(0 if all(exact) else "the model did not come back as it was")


if __name__ == "__main__":
    main()
