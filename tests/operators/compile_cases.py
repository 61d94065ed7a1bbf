"""Compile operator cases with real MindSpore, as one rank of a simulated cluster.

    python compile_cases.py DEVICES RANK FOLDER

Reads FOLDER/cases.json. For case N it writes FOLDER/N.json, with the weights' layouts or the
refusal, and FOLDER/N.ir, the graph just after sharding. Importing MindSpore costs far more than a
compile, so one process takes many cases.
"""

import ctypes
import json
import os
import shutil
import sys
from pathlib import Path


def start_mindspore(devices, rank, *, dump_graphs=True):
    # Under a launcher's variables, simulation level 0 compiles without opening a socket.
    os.environ |= {"MS_SIMULATION_LEVEL": "0", "OMPI_COMMAND": "python", "PMIX_RANK": "0"}
    os.environ |= {"RANK_SIZE": devices, "RANK_ID": rank, "GLOG_v": "3"}
    if dump_graphs:
        os.environ |= {"MS_DEV_SAVE_GRAPHS": "1", "USING_HASH_NAME": "off"}
    import mindspore
    import mindspore.communication

    [plugin] = Path(mindspore.__file__).parent.glob("lib/plugin/libmindspore_gpu.so.11.6")
    ctypes.CDLL(str(plugin), ctypes.RTLD_GLOBAL)
    mindspore.set_context(mode=mindspore.GRAPH_MODE, device_target="GPU")
    mindspore.communication.init()
    return mindspore


def tuples(value):
    if isinstance(value, dict):
        return {key: tuples(item) for key, item in value.items()}
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def compile_case(ms, case):
    """Every input is a weight, so that the compiler reports a layout for each.

    The key "consumer" is the strategy of a second operator, to which the result is redistributed.
    """
    primitive = getattr(ms.ops, case["op"], None) or getattr(ms.ops.auto_generate, case["op"])
    constants = case.get("extra", ())
    if case["op"] == "Reshape" and "out_strategy" in case:  # It stands for the next operator's.
        case["consumer"] = case.pop("out_strategy")

    class Network(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.op = primitive(**case.get("attrs", {}))
            self.op.shard(case["strategy"], case.get("out_strategy"))
            for key, value in case.get("prim_attrs", {}).items():
                self.op.add_prim_attr(key, value)
            self.consumer = ms.ops.Tanh().shard(case["consumer"]) if "consumer" in case else None
            self.weights = ms.ParameterTuple(map(weight, range(len(case["shapes"]))))

        def construct(self):
            result = self.op(*self.weights, *constants)
            return result if self.consumer is None else self.consumer(result)

    def weight(index):
        indices = index in case.get("int_inputs", ())
        dtype = ms.int32 if indices else ms.bool_ if "Logical" in case["op"] else ms.float32
        zeros = ms.common.initializer.initializer("zeros", case["shapes"][index], dtype)
        return ms.Parameter(zeros, name=f"input{index}", requires_grad=dtype == ms.float32)

    ms.reset_auto_parallel_context()
    ms.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel",
        device_num=case["devices"],
        global_rank=case["rank"],
        full_batch=True,
        **case.get("context", {}),
    )
    network = Network().set_train()
    network.compile()
    fields = ("dev_matrix", "tensor_map", "slice_shape")
    layouts = (network.parameter_layout_dict.get(weight.name, ()) for weight in network.weights)
    return [dict(zip(fields, layout, strict=False)) for layout in layouts]


def main(devices, rank, folder):
    ms = start_mindspore(devices, rank)
    for number, case in enumerate(json.loads(Path(folder, "cases.json").read_text())):
        dumps = Path(folder, str(number))
        os.environ["MS_DEV_SAVE_GRAPHS_PATH"] = str(dumps)
        try:
            outcome = {"inputs": compile_case(ms, tuples(case))}
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            outcome = {"refused": str(error).strip().partition("\n")[0]}
        Path(folder, f"{number}.json").write_text(json.dumps(outcome))
        for dump in dumps.glob("*/step_parallel_end_*.ir"):
            dump.replace(dumps.with_suffix(".ir"))
        shutil.rmtree(dumps, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
