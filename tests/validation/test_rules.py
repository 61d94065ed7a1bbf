"""Each rule has an input that triggers it, and a near miss that does not."""

import json
import shutil

import numpy as np
import pytest

import stratckpt
from stratckpt.validation.catalogue import rules_matching
from tests import naive
from tests.naive import Cut, counting
from tests.support import DATA, MANUAL, RUNS, STRATEGY, copy_of, layout, sharded, strategy

CASES = {}
"""By code: a function of (folder, is_bad) that returns a path, or a path and options."""

ROWS, COPIES = Cut((2,), (0, -1)), Cut((2,), (-1, -1))


def case(code):
    return lambda build: CASES.setdefault(code, build)


def entry_case(code, bad, near):
    CASES[code] = lambda folder, is_bad: strategy(
        folder, {"w": layout(**(bad if is_bad else near))}
    )


entry_case("SCH001", {"tensor_map": ["0", -1]}, {})
entry_case("SCH003", {"tensor_shape": None}, {"tensor_shape": [], "tensor_map": []})
entry_case("LAY001", {"dev_matrix": [0, 4]}, {"dev_matrix": [], "tensor_map": [-1, -1]})
entry_case("LAY002", {"tensor_map": [0, 0]}, {"dev_matrix": [8, 1], "tensor_map": [0, 0]})
entry_case("LAY003", {"tensor_map": [2, -1]}, {"tensor_map": [1, -1]})
entry_case("LAY004", {"tensor_shape": [16]}, {"tensor_shape": [16, 0]})
entry_case("LAY005", sharded(-1, tensor_shape=[12, 8]), {"tensor_shape": [12, 8]})
entry_case("LAY006", sharded(3, dev_matrix=[4, 4], tensor_shape=[48, 8]), sharded(8))
entry_case("LAY007", sharded(-1, step=1), sharded(-1, 3, dev_matrix=[2, 2, 2], tensor_map=[1, -1]))
entry_case("MAN001", {**MANUAL, "tensor_map": [1, -1]}, {"param_split_shape": [16, 8]})
entry_case("MAN002", {**MANUAL, "param_split_shape": [3, 0, 4, 8]}, MANUAL)
entry_case("MAN003", {**MANUAL, "indices_offset": [-1, 3, 8, 12]}, {**MANUAL, "field": 4})
entry_case(
    "MAN004",
    {**MANUAL, "indices_offset": [0, 3, 7, 12]},
    {**MANUAL, "indices_offset": [0, 30, 10, 100]},
)


def operator_case(code, bad, near):
    CASES[code] = lambda folder, is_bad: strategy(
        folder, {"w": layout()}, [("MatMul_w", bad if is_bad else near, 0)]
    )


operator_case("OPS001", [[16, 1], [4, 1]], [[1, 1], [4, 1]])
operator_case("OPS002", [[2, 2], [4, 1]], [[2, 4], [4, 1]])  # The second has no transpose.
operator_case("OPS003", [[2, 1], [2, 1]], [[2, 1], [4, 1]])


def group_case(code, bad, near):
    def build(folder, is_bad):
        (folder / "g.json").write_text(json.dumps({"parallel_group_item": bad if is_bad else near}))
        return folder / "g.json", {"devices": 8}

    CASES[code] = build


group_case("GRP001", {"mine": [1, 8]}, {"mine": [1, 7]})
group_case("GRP002", {"mine": [1, 1]}, {"mine": [1, 2], "other": [1, 2]})
group_case("GRP003", {"4-4190060298023907007": [1, 3]}, {"hccl_world_group": list(range(8))})
group_case("GRP004", {"2-4190060298023907007": [1, 2]}, {"2-4190060298023907007": [3, 1]})


@case("FIL001")
def _(folder, is_bad):
    second = "current_stage" if is_bad else "$schema"
    (folder / "s.json").write_text(f'{{"{second}": "x", "current_stage": 2}}')
    return folder / "s.json"


@case("FIL002")
def _(folder, is_bad):
    strategy(folder, {"w": layout()})
    (folder / ("parallel_strategy_0.json" if is_bad else "config.json")).write_text('{"graph": 1}')
    return folder


@case("SCH002")
def _(folder, is_bad):
    names = ["w", "w" if is_bad else "v"]
    items = [{"param_name": name, "parallel_layouts": ROWS.message()} for name in names]
    message = STRATEGY(current_stage=2, parallel_layout_item=items)
    (folder / "s.ckpt").write_bytes(message.SerializeToString())
    return folder / "s.ckpt"


@case("LAY008")
def _(folder, is_bad):
    return strategy(folder, {"a": layout(), "b": layout(), "c": layout(dev_matrix=[8 >> is_bad])})


@case("LAY009")
def _(folder, is_bad):
    name = "strategy" if is_bad else "strategy/ckpt_strategy_rank_0.ckpt"
    return RUNS["dp2_mp2_pp2_opt"] / name, {"devices": 16}


@case("STG001")
def _(folder, is_bad):
    for rank in (0, 4, 6) if is_bad else (0, 2, 4, 6):
        shutil.copy(RUNS["dp1_mp2_pp4"] / f"strategy/ckpt_strategy_rank_{rank}.ckpt", folder)
    return folder


@case("STG002")
def _(folder, is_bad):
    strategy(folder, {"w": layout()}, name="rank_0.json")
    strategy(folder, {"w": layout(tensor_map=[int(is_bad), -1])}, name="rank_1.json")
    return folder


@case("STG003")
def _(folder, is_bad):
    other = layout(tensor_shape=[32, 8]) if is_bad else layout(tensor_map=[-1, 0])
    return strategy(folder, {"0-table": layout(), "1-table": other})


@case("STG004")
def _(folder, is_bad):
    state = "adam_m.w" if is_bad else "accu_grads.w"
    return strategy(folder, {"w": layout(**sharded(-1)), state: layout()})


def small_run(folder, cut=ROWS, **options):
    return naive.save_run(folder, {"w": counting(8, 4)}, {"w": cut}, **options)


@case("MAN005")
def _(folder, is_bad):
    run = small_run(folder, Cut((2,), (0, -1), blocks=(3, 5)))
    naive.save(naive.rank_file(run, 1), {"w": counting(4 if is_bad else 5, 4)})
    return run


@case("RUN001")
def _(folder, is_bad):
    run = copy_of("dp4_mp2_opt2_dedup", folder)
    shutil.rmtree(run / "checkpoint" / "rank_1") if is_bad else None
    return run


@case("RUN002")
def _(folder, is_bad):
    run = small_run(folder)
    naive.save(naive.rank_file(run, 1), {"w": counting(4, 4).astype("<f2" if is_bad else "<f4")})
    return run


@case("RUN003")
def _(folder, is_bad):
    run = small_run(folder)
    extra = run / "checkpoint" / ("rank_2" if is_bad else "rank_2.old")
    naive.save(extra / "net_rank_2-1_10.safetensors", {"w": counting(4, 4)})
    return run


@case("RUN004")
def _(folder, is_bad):
    run = small_run(folder, COPIES)
    path = naive.rank_file(run, 1)
    path.unlink() if is_bad else naive.save(path, {}, notes={"remove_redundancy": "True"})
    return run


@case("RUN005")
def _(folder, is_bad):
    return naive.save_run(
        folder, {"w": counting(8, 4)}, {"w": ROWS, "v" if is_bad else "adam_v.w": ROWS}
    )


@case("RUN006")
def _(folder, is_bad):
    run = small_run(folder)
    for rank in (0, 1):
        frozen = {"frozen": counting(4, start=rank * is_bad)}
        naive.edit(naive.rank_file(run, rank), lambda held, new=frozen: held.update(new))
    return run


@case("RUN007")
def _(folder, is_bad):
    run = naive.save_run(folder, {"w": counting(8, 4)}, {"w": Cut((4,), (-1, -1))})
    path = naive.rank_file(run, 3)
    (shutil.move if is_bad else shutil.copy)(path, path.with_stem("net_rank_3-1_5"))
    return run, {"ignore": ["RUN004"]}


@case("RUN008")
def _(folder, is_bad):
    path = naive.rank_file(small_run(folder), 0)
    shutil.copy(path, path.with_stem(f"net_rank_0-1_{20 if is_bad else 5}"))
    return folder


@case("RUN009")
def _(folder, is_bad):
    stratckpt.reshard(RUNS["dp2_mp4"], folder, RUNS["dp2_mp4"], ranks=range(7 if is_bad else 8))
    return folder


@case("RUN010")
def _(folder, is_bad):
    shutil.rmtree(small_run(folder) / "strategy") if is_bad else small_run(folder)
    return folder / "checkpoint"


@case("RUN011")
def _(folder, is_bad):
    stratckpt.reshard(small_run(folder / "source"), folder / "out", form="safetensors")
    path = naive.rank_file(folder / "out", 1)
    path.write_bytes(path.read_bytes()[:-1] + b"!" if is_bad else path.read_bytes())
    return folder / "out"


@case("RUN012")
def _(folder, is_bad):
    for rank in (0, 1):
        tensors, node = {"w": counting(8, 4, start=rank * is_bad)}, folder / f"node_{rank}"
        source = naive.save_run(node / "source", tensors, {"w": ROWS})
        stratckpt.reshard(source, node / "out", form="ckpt", ranks=[rank])
        shutil.copytree(node / "out", folder / "out", dirs_exist_ok=True)
    return folder / "out"


@case("RUN013")
def _(folder, is_bad):
    shutil.copytree(RUNS["checkpoint2"] / "checkpoint/iteration_00000120", folder / "copy")
    return (folder / "copy").rename(folder / ("iteration_00000200" if is_bad else "best"))


@case("RUN014")
def _(folder, is_bad):
    return naive.save(folder / "w.safetensors", {} if is_bad else {"w": counting(0)})


@case("RUN015")
def _(folder, is_bad):
    for part in (1, 2):
        naive.save(folder / f"m-{part}-of-{2 + is_bad}.safetensors", {f"w{part}": counting(4)})
    return folder


@case("RUN016")
def _(folder, is_bad):
    path = naive.rank_file(small_run(folder, COPIES), 1)
    naive.save(path, {}, notes={"remove_redundancy": str(not is_bad)})
    return folder


@case("RUN017")
def _(folder, is_bad):
    names = ["a", "b", "adam_m.a", "adam_v.a", *(["adam_m.b"] if is_bad else [])]
    tensors = dict.fromkeys(names, counting(8, 4))
    return naive.save_run(folder, tensors, dict.fromkeys(names, ROWS))


@case("RUN018")
def _(folder, is_bad):
    path = naive.rank_file(small_run(folder), 1)
    name = "net_rank_1-1_5.safetensors" if is_bad else path.name
    meta = {"last_epoch": 1, "last_step": 5 if is_bad else 10, "last_ckpt_file": name}
    (path.parent / "meta.json").write_text(json.dumps(meta))
    return folder


@case("RUN019")
def _(folder, is_bad):
    job = folder / "job.yaml"
    job.write_text(f"parallel_config: {{{'data' if is_bad else 'model'}_parallel: 2}}")
    return small_run(folder / "run"), {"reading": stratckpt.Reading(config=job)}


@case("DAT001")
def _(folder, is_bad):
    path = naive.rank_file(small_run(folder, checksum=is_bad), 1)
    path.write_bytes(path.read_bytes()[:-2] + b"\0\0")
    return folder


@case("DAT002")
def _(folder, is_bad):
    name = "w" if is_bad else "bn.moving_variance"
    run = naive.save_run(folder, {name: counting(8, 4)}, {name: COPIES})
    naive.save(naive.rank_file(run, 1), {name: counting(8, 4, start=1)})
    return run


@case("DAT003")
def _(folder, is_bad):
    run = naive.save_run(folder, {"e": counting(8, 4)}, {"e": ROWS}, {"e": Cut((2,), (-1, 0))})
    naive.save(naive.rank_file(run, 1), {"e": counting(4, 4, start=16 + is_bad)})
    return run


@case("DAT004")
def _(folder, is_bad):
    half = counting(4, 4) * is_bad
    return naive.save_run(folder, {"w": np.vstack([half, half])}, {"w": ROWS})


@case("DAT005")
def _(folder, is_bad):
    bits = np.array([0x3F80, 0x7F80 if is_bad else 0x7F7F], "<u2")  # Infinity, or the largest.
    return naive.save(folder / "w.ckpt", {"w": bits.view(naive.BFLOAT16)})


@case("RUN020")
def _(folder, is_bad):
    model = shutil.copytree(DATA / "huggingface/qwen3/hf", folder / "hf")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"hidden_size": config["hidden_size"] + is_bad})
    )
    return model


FILE_RULES = [rule for rule in rules_matching([]) if rule.code[:3] not in ("JOB", "FIT", "LOS")]
"""The others need a job or a command, and are tested beside those."""


@pytest.mark.parametrize("rule", FILE_RULES, ids=lambda rule: rule.code)
@pytest.mark.parametrize("is_bad", [True, False], ids=["triggers", "near miss"])
def test_rule(rule, is_bad, tmp_path):
    built = CASES[rule.code](tmp_path, is_bad)
    path, options = built if isinstance(built, tuple) else (built, {})
    result = stratckpt.validate(path, deep=rule.code.startswith("DAT"), **options)
    assert {finding.code for finding in result.findings} == ({rule.code} if is_bad else set())
    assert result.ok == (not is_bad or rule.severity.value == "warning")
    assert all(finding.hint and finding.file for finding in result.findings)


def test_a_protobuf_without_a_required_field_is_a_schema_fault(tmp_path):
    message = STRATEGY(current_stage=2)
    message.parallel_layout_item.add(
        param_name="w", parallel_layouts={"dev_matrix": [{"dim": [2]}]}
    )
    (tmp_path / "s.ckpt").write_bytes(message.SerializePartialToString())
    [finding] = stratckpt.validate(tmp_path / "s.ckpt").findings
    assert (finding.code, finding.item) == (
        "SCH001",
        "parallel_layout_item[0].parallel_layouts.field",
    )


def test_one_stages_file_shows_its_device_count_where_there_is_no_pipeline():
    file = RUNS["dp2_mp4"] / "strategy" / "ckpt_strategy_rank_0.ckpt"
    assert [stratckpt.validate(file, devices=n).ok for n in (4, 8, 16)] == [False, True, False]
