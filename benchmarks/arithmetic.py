"""Merging an adapter, averaging and quantizing, against copying the files and against torch."""

import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np

import stratckpt
from benchmarks.huggingface import save_model, shapes_of
from benchmarks.measure import measure
from benchmarks.race import entrants, options, race

CASES = "merge", "average", "fp8"
SAVES = 3
PEER = Path(__file__).with_name("arithmetic_in_torch.py")
TOLERANCES = {"merge": (2e-7, 2**-7), "average": (2e-7, 2**-7), "fp8": (0, 0)}
"""Absolute and relative, against the peer: one step of bfloat16, for another order of summation."""


def save_adapter(folder, model, rank):
    """A float32 PEFT adapter on every projection."""
    shapes, dice = (
        shapes_of(json.loads((model / "config.json").read_text())),
        np.random.default_rng(0),
    )
    header, body, targets = {}, bytearray(), set()
    for name, (rows, columns) in ((n, s) for n, s in shapes.items() if n.endswith("_proj.weight")):
        module = name.removesuffix(".weight")
        targets.add(module.rpartition(".")[2])
        for side, shape in ("A", (rank, columns)), ("B", (rows, rank)):
            start = len(body)
            body += (0.02 * dice.standard_normal(shape, np.float32)).tobytes()
            entry = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(body)]}
            header[f"base_model.model.{module}.lora_{side}.weight"] = entry
    text = json.dumps(header).encode()
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": [*targets]}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + body
    )
    return folder


def compare(case, model, folder, arguments):
    """Returns whether the output is the peer's, or True without a peer."""
    output, baseline = folder / "output", {"cp -r": ["cp", "-r", model, folder / "output"]}
    if case == "merge":
        others = [save_adapter(folder / "adapter", model, arguments.rank)]
        title, words = f"merging an adapter of rank {arguments.rank}", ["--adapter", *others]
    elif case == "average":
        others = [
            save_model(folder / f"save{n}", "qwen3", arguments.scale, n) for n in range(1, SAVES)
        ]
        title, words = f"averaging {SAVES} saves", ["--average-with", *others]
        reading = shlex.join(["cat", *(str(other / "model.safetensors") for other in others)])
        copying = shlex.join(map(str, baseline["cp -r"]))
        baseline = {"cat, cp -r": ["sh", "-c", f"{reading} > /dev/null && {copying}"]}
    else:
        others, title, words = [], "quantizing to FP8", ["--quantize", "fp8"]

    def prepare():
        shutil.rmtree(output, ignore_errors=True)
        os.sync()

    def is_as_peers():
        """The peer is slow, so it runs once."""
        theirs = folder / "theirs"
        costs.append(measure(arguments.torch, PEER, case, theirs, model, *others, sync=True))
        atol, rtol = TOLERANCES[case]
        return stratckpt.diff_values(theirs, output, atol=atol, rtol=rtol).equal

    costs = []
    tools = entrants(arguments, "reshard", model, "--as", "huggingface", *words, "-o", output)
    check = is_as_peers if arguments.torch else None
    is_right = race(
        title, baseline | tools, rounds=arguments.rounds, prepare=prepare, is_exact=check
    )
    for seconds, cpu_seconds, peak in costs:
        name = "peft" if case == "merge" else "torch"
        print(
            f"  {name:11} {seconds:5.1f} s  {'once':22}  CPU {cpu_seconds:5.1f} s  {peak:5,.0f} MiB"
        )
    return is_right


def main():
    parser = options(__doc__, CASES, rounds=3)
    parser.add_argument("--scale", type=float, default=1, help="times the layers, and the 2.5 GB")
    parser.add_argument("--rank", type=int, default=16, help="of the adapter")
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has it, and peft")
    arguments = parser.parse_args()
    print(f"on {os.cpu_count()} cores")
    right = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
        model = save_model(Path(root, "model"), "qwen3", arguments.scale)
        for case in arguments.cases or CASES:
            with tempfile.TemporaryDirectory(dir=root) as folder:
                right.append(compare(case, model, Path(folder), arguments))
    raise SystemExit(0 if all(right) else "an output is not the peer's")


if __name__ == "__main__":
    main()
