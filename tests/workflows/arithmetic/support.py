import json
import shutil

import ml_dtypes
import numpy as np
import yaml

from tests import naive
from tests.support import DATA, cli

LORA = DATA / "lora"
TYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "I32": np.int32,
    "I64": np.int64,
}


def base(pair):
    return DATA / "huggingface" / pair / "hf"


def arrays(path):
    """Of a safetensors file, or of all those in a folder."""
    found = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                held = data[start:][slice(*entry["data_offsets"])]
                found[name] = np.frombuffer(held, TYPES[entry["dtype"]]).reshape(entry["shape"])
    return found


def storable(tensors):
    """As `naive.save` takes them."""
    return {
        name: one.view(naive.BFLOAT16) if one.dtype == ml_dtypes.bfloat16 else one
        for name, one in tensors.items()
    }


def assert_close(found, expected):
    """To a float32's precision, as a share of each tensor's largest value."""
    assert found.keys() == expected.keys()
    for name, one in expected.items():
        assert (found[name].dtype, found[name].shape) == (one.dtype, one.shape), name
        gap = np.abs(found[name].astype(float) - one.astype(float)).max()
        assert gap <= 5e-7 * np.abs(one.astype(float)).max(), name


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, one in expected.items():
        assert (found[name].dtype, found[name].shape) == (one.dtype, one.shape), name
        assert found[name].tobytes() == one.tobytes(), name


def exported(source, out, *options, form="huggingface"):
    cli("reshard", source, "--as", form, "-o", out, *options)
    return arrays(out)


def altered_adapter(name, folder, change=None, **keys):
    """A copy of a PEFT sample, with other config keys, after `change` has had its tensors."""
    folder = shutil.copytree(LORA / "peft" / name / "adapter", folder / "adapter")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    if change:
        tensors = arrays(folder)
        change(tensors)
        naive.save(folder / "adapter_model.safetensors", tensors)
    return folder


def altered_job(name, folder, old, new):
    text = (LORA / name / "job.yaml").read_text()
    assert old in text
    (folder / "other.yaml").write_text(text.replace(old, new))
    return folder / "other.yaml"


def without_job(name, folder):
    """A sample's output, away from the YAML that lies beside it."""
    return shutil.copytree(LORA / name / "output", folder / "lone" / "output")


def v4_with_adapters(folder):
    """A save of the DeepSeek-V4 sample with random adapters, and its job beside it."""
    sample, dice = base("deepseek_v4").parent, np.random.default_rng(0)
    tensors = naive.load(sample / "mindformers.safetensors")
    for name in [name for name in tensors if name.endswith("self_attention.linear_proj.weight")]:
        rows, columns = tensors[name].shape
        for side, shape in ("a", (2, columns)), ("b", (rows, 2)):
            tensors[f"{name.removesuffix('weight')}lora_{side}"] = dice.random(shape, np.float32)
    naive.save(folder / "run" / "w.safetensors", tensors)
    job = yaml.safe_load((sample / "job.yaml").read_text()) | {"parallelism": {}}
    job["lora_config"] = {"target_modules": r"self_attention\.linear_proj$", "lora_rank": 2}
    (folder / "run" / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "run"
