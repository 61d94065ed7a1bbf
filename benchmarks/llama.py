"""A Llama-shaped run with Adam state, in which every element's bits say where it belongs."""

import json
import math
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import stratckpt
from tests import naive

_ROWS_AT_ONCE = 1 << 10


@dataclass(frozen=True)
class Llama:
    """The model under some degrees, where the optimizer may shard every matrix in full."""

    dp: int
    mp: int
    pp: int = 1
    layers: int = 4
    hidden: int = 2048
    ffn: int = 5632
    vocabulary: int = 4096
    optimizer_sharding: bool = True

    @property
    def devices(self):
        return self.dp * self.mp * self.pp

    @cached_property
    def stages(self):
        """Per stage, each tensor's shape and the dim that the model cuts."""
        square, wide = (self.hidden, self.hidden), (self.ffn, self.hidden)
        layer = {f"attention.w{x}.weight": (square, int(x == "o")) for x in "qkvo"}
        layer |= {f"feed_forward.w{n}.weight": (wide, 0) for n in (1, 3)}
        layer["feed_forward.w2.weight"] = wide[::-1], 1
        layer |= {f"{x}_norm.weight": ((self.hidden,), None) for x in ("attention", "ffn")}
        stages = [{} for _ in range(self.pp)]
        table = (self.vocabulary, self.hidden), 0
        stages[0]["model.tok_embeddings.embedding_weight"] = stages[-1]["lm_head.weight"] = table
        for n in range(self.layers):
            stages[n * self.pp // self.layers] |= {
                f"model.layers.{n}.{k}": v for k, v in layer.items()
            }
        prefixes = "", "adam_m.", "adam_v."
        return [{p + name: v for name, v in stage.items() for p in prefixes} for stage in stages]

    def shards(self, rank):
        """For each tensor: its name, its full shape, and this rank's range on each dim.

        They come in the order of their names, as in the safetensors files that MindSpore saves.
        """
        stage, local = divmod(rank, self.dp * self.mp)
        replica, part = divmod(local, self.mp)
        for name, (shape, cut) in sorted(self.stages[stage].items()):
            ranges = [range(length) for length in shape]
            if cut is not None:
                ranges[cut] = _part(ranges[cut], part, self.mp)
            if cut is not None and self.optimizer_sharding:
                ranges[0] = _part(ranges[0], replica, self.dp)
            yield name, shape, ranges

    def save_strategy(self, path):
        """Save one merged file, in the encoding of its suffix, without shapes."""
        mesh = {"dev_matrix": [self.dp, self.mp], "field": 0}
        layouts, operators = {}, {}
        for number, stage in enumerate(self.stages):
            for name, (shape, cut) in stage.items():
                is_sharded = cut is not None and self.optimizer_sharding
                layouts[f"{number}-{name}"] = {
                    **mesh,
                    "tensor_map": [0 if dim == cut else -1 for dim in range(len(shape))],
                    "opt_weight_shard_step": self.mp if is_sharded else 0,
                    "opt_weight_shard_size": -1 if is_sharded else 0,
                }
                if cut is not None and not name.startswith("adam"):
                    inner, outer = (self.mp, 1) if cut else (1, self.mp)
                    cuts = [[self.dp, inner], [outer, inner]]
                    operators[f"MatMul_{name}"] = {"parallel_strategy": cuts, "stage": number}
        sections = {"parallel_layout_item": layouts, "parallel_strategy_item": operators}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".json").write_text(json.dumps({"current_stage": 1, **sections}))
        if path.suffix != ".json":
            stratckpt.convert(path.with_suffix(".json"), path, force=True)
            path.with_suffix(".json").unlink()
        return path

    def save_run(self, folder, *, sparse=False):
        """Save it in safetensors. A sparse run has headers, and holes for its data."""
        self.save_strategy(folder / "strategy" / "merged_strategy.ckpt")
        for rank in range(self.devices):
            if rank % (self.dp * self.mp) == 0:  # The ranks of a stage have equal headers.
                header, size = self._header(rank)
            path = folder / "checkpoint" / f"rank_{rank}" / f"llama_rank_{rank}-1_100.safetensors"
            path.parent.mkdir(parents=True)
            with path.open("wb") as file:
                file.write(header)
                for shard in () if sparse else self.shards(rank):
                    file.writelines(_contents(*shard))
                file.truncate(len(header) + size)
        return folder

    def holds_its_values(self, folder, every=1):
        """Whether the files in `folder`'s rank_N are exactly what they should be."""
        for rank in range(0, self.devices, every):
            [path] = (p for p in (folder / f"rank_{rank}").iterdir() if p.suffix != ".json")
            held = naive.load(path)
            for name, shape, ranges in self.shards(rank):
                data = b"".join(_contents(name, shape, ranges))
                if held.get(name) != ("Float32", tuple(map(len, ranges)), data):
                    return False
        return True

    def _header(self, rank):
        """A rank's header, and the number of bytes that follow it."""
        entries, size = {}, 0
        for name, _, ranges in self.shards(rank):
            shape = list(map(len, ranges))
            span = [size, size := size + 4 * math.prod(shape)]
            entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": span}
        text = json.dumps(entries).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text, size


def _part(whole, number, parts):
    return whole[len(whole) // parts * number : len(whole) // parts * (number + 1)]


def _contents(name, shape, ranges):
    """A shard's bytes, in pieces. All values are finite as float32."""
    base = zlib.crc32(name.encode()) >> 4
    columns = np.array(ranges[1] if len(shape) > 1 else [0], "<u4")
    for start in range(0, len(ranges[0]), _ROWS_AT_ONCE):
        rows = np.array(ranges[0][start : start + _ROWS_AT_ONCE], "<u4")
        yield (base + rows[:, None] * math.prod(shape[1:]) + columns).tobytes()
