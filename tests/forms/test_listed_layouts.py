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
from tests.support import DATA, ORACLE, ROOT

pytestmark = pytest.mark.oracle

JOBS = sorted(path.name for path in (DATA / "jobs").iterdir())


def strategy_of(job):
    return load_strategy(locate(DATA / "jobs" / job / "strategy"))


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
