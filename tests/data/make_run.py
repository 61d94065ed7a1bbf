"""Make one rank's files of a test run again, with real MindSpore and no accelerator.

    python -m tests.data.make_run RUN RANK FOLDER

RUN is a name from README.md, such as dp2_mp2_pp2_opt, or `single`. It sets the degrees and options.
FOLDER gets the rank's strategy and weights, under the names that they have in the run.
"""

import os
import re
import sys
import zlib
from pathlib import Path

import numpy as np

from tests.operators.compile_cases import start_mindspore

LAYERS, HIDDEN, FEED_FORWARD, VOCABULARY, MICRO_BATCH = 4, 24, 48, 96, 48
COUNTERS = {"epoch_num": 3, "step_num": 120, "loss_scale": 1024.0}
WITH_CHECKSUMS = ("dp2_mp2_pp2_opt", "dp4_mp2_opt2_dedup")
BLOCK_SHAPES = {
    "gamma": (HIDDEN,),
    "beta": (HIDDEN,),
    "wq": (HIDDEN, HIDDEN),
    "wo": (HIDDEN, HIDDEN),
    "w1": (FEED_FORWARD, HIDDEN),
    "b1": (FEED_FORWARD,),
    "w2": (HIDDEN, FEED_FORWARD),
}


def values_of(name, shape):
    """Counts up from a base that the name decides."""
    base = zlib.crc32(name.encode()) % 1000 * 10_000
    return np.arange(base, base + np.prod(shape), dtype=np.float32).reshape(shape)


def build_network(ms, words, dp, mp, pp):
    nn, ops = ms.nn, ms.ops

    def parameter(shape):
        return ms.Parameter(ms.Tensor(np.zeros(shape, np.float32)))

    def linear(*strategy):
        return ops.MatMul(transpose_b=True).shard(strategy)

    by_rows, by_columns = ((dp, 1), (mp, 1)), ((dp, mp), (1, mp))
    up, down = by_rows, by_columns
    if "nested" in words:
        mesh = ms.Layout((dp, mp), ("dp", "mp"))
        up = mesh("None", "None"), mesh(("dp", "mp"), "None")
        down = mesh("None", ("mp", "dp")), mesh("None", ("mp", "dp"))
    is_tied = "tied" in words

    class Block(nn.Cell):
        def __init__(self):
            super().__init__()
            for name, shape in BLOCK_SHAPES.items():
                setattr(self, name, parameter(shape))
            self.normalise = ops.LayerNorm(1, 1).shard(((dp, 1), (1,), (1,)))
            self.query, self.project = linear(*by_rows), linear(*by_columns)
            self.widen, self.narrow = linear(*up), linear(*down)
            self.add_bias = ops.BiasAdd().shard(((dp, mp), (mp,)))
            self.residual = ops.Add().shard(((dp, 1), (dp, 1)))

        def construct(self, x):
            query = self.query(self.normalise(x, self.gamma, self.beta)[0], self.wq)
            x = self.residual(x, self.project(query, self.wo))
            wide = self.add_bias(self.widen(x, self.w1), self.b1)
            return self.residual(x, self.narrow(wide, self.w2))

    class Lookup(nn.Cell):
        def __init__(self):
            super().__init__()
            self.table = parameter((VOCABULARY, HIDDEN))
            self.rows = ops.Gather().shard(((mp, 1), (dp,)))

        def construct(self, tokens):
            return self.rows(self.table, tokens, 0)

    class Loss(nn.Cell):
        def __init__(self):
            super().__init__()
            if not is_tied:
                self.weight = parameter((VOCABULARY, HIDDEN))
            self.score, self.average = linear(*by_rows), ops.ReduceMean().shard(((dp, mp),))

        def construct(self, x, weight):
            return self.average(self.score(x, weight))

    class Network(nn.Cell):
        def __init__(self):
            super().__init__()
            self.embedding = Lookup()
            self.layers = nn.CellList([Block() for _ in range(LAYERS)])
            self.head = Loss()

        def construct(self, tokens):
            x = self.embedding(tokens)
            for block in self.layers:
                x = block(x)
            return self.head(x, self.embedding.table if is_tied else self.head.weight)

    if is_tied:  # Stages can share a parameter only within a reused cell.
        Network.__init__ = ms.lazy_inline(Network.__init__)
    network = Network()
    network.layers[0].wq.requires_grad = "frozen" not in words
    if pp > 1:
        blocks = ((block, number * pp // LAYERS) for number, block in enumerate(network.layers))
        for cell, stage in ((network.embedding, 0), *blocks, (network.head, pp - 1)):
            cell.pipeline_stage = stage
        for stage in (0, pp - 1) if is_tied else ():
            network.embedding.table.add_pipeline_stage(stage)
    return network


def parallel_settings(words, devices, pp, strategy):
    settings = {
        "parallel_mode": "semi_auto_parallel",
        "device_num": devices,
        "pipeline_stages": pp,
        "full_batch": True,
        "strategy_ckpt_config": {
            "save_file": str(strategy),
            "only_trainable_params": "frozen" in words,
        },
    }
    if "opt" in words or "opt2" in words:
        size = {"optimizer_weight_shard_size": 2} if "opt2" in words else {}
        settings["enable_parallel_optimizer"] = True
        settings["parallel_optimizer_config"] = {"parallel_optimizer_threshold": 0, **size}
    return settings


def names_to_save(step, rank, *, without_replicas):
    from mindspore.train._utils import get_parameter_redundancy, remove_param_redundancy

    if not without_replicas:
        return None
    layouts = step.parameter_layout_dict
    owned = remove_param_redundancy(get_parameter_redundancy(layouts)).get(rank, ())
    return lambda name: name in owned or name not in layouts


def main(run, rank, folder):
    words, degrees = run.split("_"), dict(re.findall(r"(dp|mp|pp)(\d+)", run))
    dp, mp, pp = (int(degrees.get(name, 1)) for name in ("dp", "mp", "pp"))
    devices = dp * mp * pp
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)  # MindSpore leaves its logs in the working folder.
    ms = start_mindspore(str(devices), str(rank), dump_graphs=False)
    from mindspore.nn.wrap.cell_wrapper import _TrainGradAccuStepCell
    from mindspore.train.serialization import _convert_cell_param_and_names_to_dict

    if devices > 1:
        strategy = folder / "strategy" / f"ckpt_strategy_rank_{rank}.ckpt"
        strategy.parent.mkdir(parents=True, exist_ok=True)
        ms.set_auto_parallel_context(**parallel_settings(words, devices, pp, strategy))
    network = build_network(ms, words, dp, mp, pp)
    adam = ms.nn.AdamWeightDecay(network.trainable_params())
    if pp > 1:
        step = _TrainGradAccuStepCell(ms.nn.PipelineCell(network, pp), adam)
    else:
        step = ms.nn.TrainOneStepCell(network, adam)
    for one in (*network.get_parameters(), *adam.moments1, *adam.moments2):
        one.set_data(ms.Tensor(values_of(one.name, one.shape)))
    if devices > 1:  # Compiling saves the strategy, and leaves each parameter as this rank's shard.
        step.set_train().compile(ms.Tensor(np.zeros(MICRO_BATCH * pp, np.int32)))

    # save_checkpoint(step) would wait for the other stages, so it gets the shards themselves.
    chosen = names_to_save(step, rank, without_replicas="dedup" in words)
    shards = _convert_cell_param_and_names_to_dict(step, chosen, devices > 1)
    stem = f"checkpoint/rank_{rank}/tiny_rank_{rank}-3_120" if devices > 1 else "full"
    (folder / stem).parent.mkdir(parents=True, exist_ok=True)
    for form in ("ckpt", "safetensors"):
        ms.save_checkpoint(
            [{"name": name, "data": ms.Tensor(shard.data)} for name, shard in shards.items()],
            f"{folder / stem}.{form}",
            append_dict=COUNTERS,
            crc_check=run in WITH_CHECKSUMS,
            format=form,
            remove_redundancy="dedup" in words,
        )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]).absolute())
