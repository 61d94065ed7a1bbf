"""What is shipped matches its sources, and works away from them."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest
import yaml
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from hatchling.builders.wheel import WheelBuilder

from tests.support import EXAMPLES, ROOT, cli


def test_the_wheel_works_outside_the_checkout(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert (site / "stratckpt/py.typed").exists()
    assert (site / "stratckpt/proto/strategy.proto").exists()

    def run(*args):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *args], cwd=tmp_path, env=environment)

    assert str(site).encode() in run("-c", "import stratckpt; print(stratckpt.__file__)")
    run("-m", "stratckpt", "merge", EXAMPLES / "dp2_mp4_opt", "-o", "strategy.json")
    run("-m", "stratckpt", "validate", "strategy.json")
    run("-m", "stratckpt", "infer", "op", EXAMPLES / "cases" / "matmul.json")


def test_the_descriptors_are_compiled_from_proto(tmp_path):
    """`make descriptors` compiles them again."""
    fresh, names = tmp_path / "fresh", sorted(path.name for path in (ROOT / "proto").iterdir())
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--descriptor_set_out={fresh}"]
    subprocess.run([*protoc, "--proto_path=.", *names], cwd=ROOT / "proto", check=True)
    shipped = ROOT / "stratckpt/strategy/descriptors.binpb"
    first, second = (FileDescriptorSet.FromString(p.read_bytes()) for p in (fresh, shipped))
    assert first == second


@pytest.mark.parametrize("path", sorted((ROOT / "schemas").iterdir()), ids=lambda path: path.name)
def test_schemas_are_valid(path):
    schema = json.loads(path.read_text())
    assert jsonschema.validators.validator_for(schema, None) is jsonschema.Draft202012Validator
    jsonschema.Draft202012Validator.check_schema(schema)


def test_the_pre_commit_hook_picks_strategies_and_not_weights():
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    names = [str(path.relative_to(EXAMPLES)) for path in EXAMPLES.glob("dp*/**/*.*")]
    picked = [name for name in names if re.search(hook["files"], name)]
    assert picked == [name for name in names if "checkpoint" not in Path(name).parts]
    cli(*hook["entry"].split()[1:], *(EXAMPLES / name for name in picked))
