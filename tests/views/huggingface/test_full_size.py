"""Opt-in, with STRATCKPT_FULL_SIZE=1: plan the import of real releases, from sparse files."""

import json
import math
import os

import pytest

from stratckpt.models.config_json import model_of
from stratckpt.models.huggingface import quantized_names, shared_parameters, tensors_of
from tests.support import SHARED, cli

RELEASES = {
    "Qwen--Qwen3-0.6B": 596_049_920,
    "Qwen--Qwen3-30B-A3B": 30_532_122_624,
    "Qwen--Qwen3-32B-FP8": 32_762_123_264,
    "Qwen--Qwen3-235B-A22B-FP8": 235_093_634_560,
    "deepseek-ai--DeepSeek-V3": 683e9,
    "moonshotai--Kimi-K2-Instruct": 1026e9,
}
"""With their numbers of parameters."""

pytestmark = pytest.mark.skipif(
    not (os.environ.get("STRATCKPT_FULL_SIZE") and SHARED.is_dir()),
    reason="STRATCKPT_FULL_SIZE is not set, or there is no reference data",
)


def write_sparse(path, shapes, quantized):
    header, size = {}, 0
    for name, shape in shapes.items():
        entries = [(name, "F8_E4M3", 1, shape) if name in quantized else (name, "BF16", 2, shape)]
        if name in quantized:
            entries.append((f"{name}_scale_inv", "F32", 4, [-(-n // 128) for n in shape]))
        for one, dtype, width, lengths in entries:
            offsets = [size, size := size + width * math.prod(lengths)]
            header[one] = {"dtype": dtype, "shape": lengths, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_is_planned(release, tmp_path):
    text = (SHARED / "public" / "configs" / f"{release}_config.json").read_text()
    (tmp_path / "config.json").write_text(text)
    model = model_of(json.loads(text), release)
    shapes = {name: s for p in shared_parameters(model) for name, s in tensors_of(p, model)}
    assert sum(map(math.prod, shapes.values())) == pytest.approx(RELEASES[release], rel=1e-3)
    quantized = quantized_names(model) if "quantization_config" in text else ()
    write_sparse(tmp_path / "model.safetensors", shapes, quantized)
    degrees = "--dp", 2, "--mp", 4, "--pp", 2, *["--ep", 8] * bool(model.experts)
    try:
        cli("reshard", tmp_path, *degrees, "--dry-run", "-o", tmp_path.parent / "out")
    finally:
        (tmp_path / "model.safetensors").unlink()
