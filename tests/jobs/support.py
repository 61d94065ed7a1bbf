"""The real jobs in tests/data, and ways to vary and to compare them."""

import json
from copy import deepcopy
from functools import reduce

import yaml

from tests.support import DATA

JOBS = {path.name: path for path in sorted((DATA / "jobs").glob("*/")) if path.is_dir()}
SAVES = {
    "graph": DATA / "checkpoint2" / "deepseek_dp2_mp2_pp2_ep2_opt_dedup",
    "pynative8": DATA / "checkpoint2" / "pynative_dp2_mp2_pp2_ep2",
    "pynative16": DATA / "checkpoint2" / "pynative_dp16_shard8_ep2_dedup",
}


def yaml_of(name):
    return (JOBS | SAVES)[name] / "job.yaml"


def strategy(name):
    return JOBS[name] / "strategy_json"


def parsed(text):
    return yaml.safe_load(text)


def at(values, key):
    return reduce(lambda section, step: (section or {}).get(step), key.split("."), values)


def varied_text(name, changes):
    """A job with some dotted keys changed."""
    values = parsed(yaml_of(name).read_text())
    for key, value in deepcopy(changes).items():
        *sections, last = key.split(".")
        reduce(lambda section, step: section.setdefault(step, {}), sections, values)[last] = value
    return yaml.safe_dump(values, sort_keys=False)


def varied(name, path, changes):
    path.write_text(varied_text(name, changes))
    return path


def printed_keys(outcome):
    return parsed(outcome.out.partition("set:\n")[2])


def flags_of(job):
    """The options that ask for the parallelism of a graph job."""
    values = parsed(job.read_text())
    names = {"dp": "data", "mp": "model", "ep": "expert", "cp": "context"}
    flags = {flag: at(values, f"parallel_config.{x}_parallel") or 1 for flag, x in names.items()}
    size = at(values, "parallel.parallel_optimizer_config.optimizer_weight_shard_size") or "full"
    flags |= {
        "pp": at(values, "parallel_config.pipeline_stage") or 1,
        "interleave": at(values, "model.model_config.pp_interleave_num") or 1,
        "offset": json.dumps(at(values, "model.model_config.offset") or 0),
        "opt-shard": size if at(values, "parallel.enable_parallel_optimizer") else "off",
    }
    return [f"--{flag}={value}" for flag, value in flags.items()]


def entries(path):
    """The layouts in a merged JSON strategy or a folder of stages, by stage and name."""
    files = [path] if path.is_file() else sorted(path.iterdir(), key=lambda p: (len(p.name), p))
    found = {}
    for number, file in enumerate(files):
        for name, item in json.loads(file.read_text()).get("parallel_layout_item", {}).items():
            stage, own = name.split("-", 1) if name[0].isdigit() else (number, name)
            found[int(stage), own] = item
    return found


def document(run, name):
    [path] = run.glob(f"checkpoint/*/{name}.json")
    return json.loads(path.read_text())
