"""From the layouts that MindSpore lists for a compiled job, back to that job's strategy."""

import json
import pickle
import subprocess
from dataclasses import replace

import pytest

from stratckpt.checkpoint.model import Placement, Tensor
from stratckpt.core.layout import Layout
from stratckpt.forms.checkpoint2.layouts import Layouts
from stratckpt.forms.checkpoint2.metadata import ListedLayout
from stratckpt.storage.location import locate
from stratckpt.strategy.loading import load_strategy
from stratckpt.weights.dtypes import BY_CODE
from tests.support import ORACLE, ROOT, SHARED, needs_shared

pytestmark = [pytest.mark.oracle, needs_shared]

JOBS = """deepseek_dp2_mp2_ep4_opt deepseek_dp4_mp2_pp2_v2_ep2_opt deepseek_tiny_dp4_ep4_opt
    moe_dp2_cp2_mp2_ep4_opt moe_dp4_mp2_ep4_opt moe_dp4_mp2_pp2_ep2_opt2 moe_dp8_ep8
    qwen3_dp2_cp2_mp2_opt2 qwen3_dp2_mp2_pp2_v2_opt qwen3_dp2_mp4 qwen3_dp4_mp2_opt
    qwen3_dp4_pp2_opt_tied""".split()


def strategy_of(job):
    return load_strategy(locate(SHARED / "jobs" / job / "strategy"))


@pytest.fixture(scope="module")
def listed_by_mindspore(tmp_path_factory):
    specs = list({spec for job in JOBS for _, _, spec in strategy_of(job).entries()})
    entries = json.dumps([[spec.dev_matrix, spec.tensor_map, spec.shard_size] for spec in specs])
    result = tmp_path_factory.mktemp("listed") / "result.pickle"
    command = ORACLE, ROOT / "tests/in_mindspore.py", result, "listed_layouts", entries
    subprocess.run(command, cwd=result.parent, check=True)
    return dict(zip(specs, pickle.loads(result.read_bytes()), strict=True))


@pytest.mark.parametrize("job", JOBS)
def test_a_graph_jobs_strategy_is_recovered(job, listed_by_mindspore):
    compiled, listed, tensors = strategy_of(job), {}, {}
    for stage, name, spec in compiled.entries():
        spelled, ranks = listed_by_mindspore[spec], tuple(compiled.ranks(stage.number))
        layout = Layout.of(spelled["device_matrix"], spelled["tensor_map"])
        listed[name] = ListedLayout(layout, tuple(spelled["alias_name"]), ranks)
        tensors[name] = Tensor(name, BY_CODE["F32"], (), (Placement(layout, ranks, ()),))
    found = Layouts(listed, tensors).strategy(compiled.path)
    shapeless = found.with_specs(lambda _, spec: replace(spec, tensor_shape=None))
    wrong = {
        (shapeless.parameters[name][stage.number], spec): name
        for stage, name, spec in compiled.entries()
        if shapeless.parameters[name][stage.number] != spec
    }
    assert not wrong
