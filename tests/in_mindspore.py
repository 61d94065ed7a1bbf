"""A script for the oracle's interpreter: runs one function here, and saves what it returns.

python in_mindspore.py RESULT.pickle FUNCTION ARGUMENT...
"""

import importlib.metadata
import importlib.util
import json
import math
import pickle
import sys
import types
from pathlib import Path


def stored(tensor):
    """As tests.naive.Stored."""
    if isinstance(tensor, str):
        return "str", (), tensor.encode()
    return str(tensor.dtype), tuple(tensor.shape), tensor.get_bytes()


def load_weights(*paths):
    import mindspore as ms

    loaded = (ms.load_checkpoint(p, crc_check=True, format=Path(p).suffix[1:]) for p in paths)
    return [{name: stored(tensor) for name, tensor in one.items()} for one in loaded]


def load_layouts(*paths):
    from mindspore.parallel._parallel_serialization import _extract_layout_map

    return [_extract_layout_map(path) for path in paths]


def transform(*arguments):
    import mindspore as ms

    ms.transform_checkpoints(*arguments)


def slice_unified(folder, strategy, output, devices):
    import mindspore as ms

    for rank in range(int(devices)):
        ms.load_distributed_checkpoint(
            None,
            predict_strategy=strategy,
            format="safetensors",
            unified_safetensors_dir=folder,
            dst_safetensors_dir=output,
            rank_id=rank,
        )


def reshard_beside_mindspore(source, target, output, *packages):
    """`packages` are folders that supply what this interpreter lacks."""
    import mindspore as ms

    sys.path += packages
    import stratckpt

    first = next(Path(target).iterdir())
    before = set(ms.build_searched_strategy(str(first)))
    stratckpt.reshard(source, output, target)
    return before == set(ms.build_searched_strategy(str(Path(output, "strategy", first.name))))


def load_checkpoint2(folder, *names):
    _hollow_out_mindformers("core", "utils", "checkpoint", "pynative", "pynative.pet")
    from mindformers.checkpoint import checkpoint, sharded_tensor

    iteration = checkpoint.get_checkpoint_path(folder)
    common = checkpoint.CommonInfo.load_common(f"{iteration}/common.json")
    wanted = {name: sharded_tensor.build_sharded_tensor(name) for name in names}
    found = checkpoint.get_metadata_of_checkpoint(iteration)
    loaded = checkpoint.ReshardLoader(iteration, wanted, *found).load()
    return vars(common), {name: stored(loaded[name]) for name in names}


def unify(source, strategy, output, suffix):
    import mindspore as ms

    def choose(name):
        return "lm_head.weight" if name == "head.weight" else True

    ms.unified_safetensors(source, strategy, output, True, suffix, 1, choose)


def listed_layouts(entries):
    """For each [mesh, tensor map, shard size], the layout that Checkpoint 2.0 would list."""
    from mindspore.parallel.strategy import _NetStrategyInfo

    lister, listed = _NetStrategyInfo.__new__(_NetStrategyInfo), []
    for mesh, tensor_map, size in json.loads(entries):
        entry = types.SimpleNamespace(
            dev_matrix=mesh,
            tensor_map=tensor_map,
            opt_weight_shard_size=size,
            rank_list=list(range(math.prod(mesh))),
            tensor_type=None,
            tensor_shape=None,
        )
        listed.append(lister._layout_process(entry)[0].to_dict())
    return listed


def adapter_manifest(folder):
    _hollow_out_mindformers("core", "utils", "checkpoint", "pynative", "pynative.pet")
    from mindformers.checkpoint.utils import get_adapter_manifest_path

    return get_adapter_manifest_path(folder)


def resume_files(folder, file_format, devices):
    """What each rank would resume from, or why it would not."""
    _hollow_out_mindformers("core", "utils", "trainer")
    unused = dict.fromkeys(("get_last_checkpoint", "is_hyper_param_existed_in_sf_dir"))
    sys.modules["mindformers.trainer.utils"] = types.SimpleNamespace(**unused)
    sys.modules["mindformers.utils.parallel_utils"] = types.SimpleNamespace(barrier_world=len)
    from mindformers.tools import resume_ckpt

    resume_ckpt.remake_folder = lambda path, **_: Path(path).mkdir(parents=True, exist_ok=True)
    names = []
    for rank in range(int(devices)):
        resume_ckpt.get_real_rank = lambda rank=rank: rank
        try:
            names.append(resume_ckpt.get_resume_checkpoint_by_meta(folder, file_format))
        except ValueError as error:
            return str(error)
    return names


def _hollow_out_mindformers(*packages):
    """Its packages' `__init__` files import the whole training stack, which needs a device."""
    [root] = importlib.util.find_spec("mindformers").submodule_search_locations
    for name in ("mindformers", *(f"mindformers.{package}" for package in packages)):
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = [str(Path(root, *name.split(".")[1:]))]
        module.__version__ = importlib.metadata.version("mindformers")
    importlib.import_module("mindformers.tools")


if __name__ == "__main__":
    result, function, *arguments = sys.argv[1:]
    Path(result).write_bytes(pickle.dumps(globals()[function](*arguments)))
