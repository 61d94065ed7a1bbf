"""Opt-in: MindFormers' real networks against transformers, on jobs with random forward-pass keys.

It needs STRATCKPT_ORACLE and STRATCKPT_TRANSFORMERS. STRATCKPT_LOGITS names a folder in which to
keep the trainer's logits between runs, and STRATCKPT_PROGRAM another `stratckpt` to test.
"""

import json
import os
import shutil
import subprocess
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support import ORACLE, cli
from tests.views.huggingface.draws import OTHERS, PLAIN, drawn, write_job
from tests.views.support import MINDFORMERS_KEYS, TRANSFORMERS

HERE = Path(__file__).parent
PROGRAM = os.environ.get("STRATCKPT_PROGRAM")
DRAWS = drawn(60)
TOLERANCE = 1e-4
"""Of the largest logit. Plain jobs show about 1e-6."""

pytestmark = pytest.mark.oracle
needs_transformers = pytest.mark.skipif(
    not TRANSFORMERS, reason="STRATCKPT_TRANSFORMERS is not set"
)


def name_of(family, keys):
    return f"{family}-{zlib.crc32(repr(PLAIN[family] | keys).encode()):08x}"


def compute_logits(python, script, folders, cwd):
    """One process does them all, since importing either library is most of the cost."""
    results = "logits.npy", "refused.txt"
    if todo := [f for f in folders if not any((f / name).exists() for name in results)]:
        words = [python, HERE / script, "logits", *todo]
        subprocess.run(words, cwd=cwd, check=True, capture_output=True)


def written(*words):
    """Whether the command wrote its output. It may only refuse otherwise."""
    if PROGRAM:
        code = subprocess.run([PROGRAM, *map(str, words)], capture_output=True).returncode
    else:
        code = cli(*words, code=None).code
    assert code in (0, 2)
    return code == 0


def verdict(ours, theirs):
    if not (theirs / "logits.npy").exists():
        return "does not run"
    expected, found = np.load(ours / "logits.npy"), np.load(theirs / "logits.npy")
    error = np.abs(found - expected).max() / np.abs(expected).max()
    return "agrees" if error < TOLERANCE else "differs"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The draws that MindFormers runs, as (family, keys, folder of job, weights and logits)."""
    root = Path(os.environ.get("STRATCKPT_LOGITS") or tmp_path_factory.mktemp("trained"))
    runs = [(family, keys, root / name_of(family, keys)) for family, keys in DRAWS]
    runs = list({run[2]: run for run in runs}.values())
    for family, keys, folder in runs:
        write_job(folder / "job.yaml", family, PLAIN[family] | keys)
    compute_logits(ORACLE, "in_mindformers.py", [folder for *_, folder in runs], root)
    runs = [run for run in runs if (run[2] / "logits.npy").exists()]
    assert len(runs) > 0.8 * len(DRAWS)
    return runs


@pytest.fixture(scope="module")
def exports(trained, tmp_path_factory):
    """The exports that were not refused, by their run's folder."""
    root, found = tmp_path_factory.mktemp("exports"), {}
    for _, _, folder in trained:
        source = folder / "weights.safetensors", "--config", folder / "job.yaml"
        order = ["--fused-fixed", "*"] * ("LlamaConfig" in source[2].read_text())
        if written("reshard", *source, *order, "--as", "huggingface", "-o", root / folder.name):
            found[folder] = root / folder.name
    compute_logits(TRANSFORMERS, "in_transformers.py", found.values(), root)
    return found


def require_agreement(verdicts):
    print(Counter(found for *_, found in verdicts))
    assert not [one for one in verdicts if one[-1] not in ("agrees", "refused")]


@needs_transformers
def test_an_export_gives_the_trainers_logits_or_is_refused(trained, exports):
    verdicts = [
        (
            family,
            keys,
            run.name,
            verdict(run, exports[run]) if run in exports else "refused",
        )
        for family, keys, run in trained
    ]
    require_agreement(verdicts)
    refused = [(family, keys) for family, keys, _, found in verdicts if found == "refused"]
    single = drawn(0)
    assert [one for one in refused if one in single] == [(f, k) for f in PLAIN for k in OTHERS[f]]


@needs_transformers
def test_an_import_gives_a_job_that_states_nothing_the_same_logits(trained, exports, tmp_path):
    """The job has only what MindFormers needs to run on a CPU, and gets the rest."""
    needed = """type architectures seq_length pad_token_id hidden_dropout input_sliced_sig
        params_dtype param_init_type compute_dtype fused_rms_norm moe_grouped_gemm""".split()
    imports = {}
    for family, _, run in (one for one in trained if one[2] in exports):
        bare = {key: value for key, value in PLAIN[family].items() if key in needed}
        job, out = write_job(tmp_path / "job.yaml", family, bare), tmp_path / run.name
        if written("reshard", exports[run], "--to", job, "--as", "safetensors", "-o", out):
            shutil.copy(next(out.rglob("*.safetensors")), out / "weights.safetensors")
            imports[run] = out
    compute_logits(ORACLE, "in_mindformers.py", imports.values(), tmp_path)
    require_agreement(
        [
            (family, keys, run.name, verdict(exports[run], imports[run]))
            for family, keys, run in trained
            if run in imports
        ]
    )
    assert len(imports) == len(exports)


def test_the_recorded_keys_are_those_of_the_real_config_classes(tmp_path):
    """tests/models checks that each of them is classified."""
    words = [ORACLE, HERE / "in_mindformers.py", "keys", tmp_path / "keys.json"]
    subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
    real = json.loads((tmp_path / "keys.json").read_text())
    assert real == json.loads(MINDFORMERS_KEYS.read_text())
