"""A slow and obvious model of runs. It shares nothing with stratckpt but the message classes."""

import itertools
import json
import math
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stratckpt.strategy.descriptors import message_class

TYPES = {
    "BOOL": ("Bool", "?"),
    "I8": ("Int8", "i1"),
    "I16": ("Int16", "<i2"),
    "I32": ("Int32", "<i4"),
    "I64": ("Int64", "<i8"),
    "U8": ("UInt8", "u1"),
    "U16": ("UInt16", "<u2"),
    "U32": ("UInt32", "<u4"),
    "U64": ("UInt64", "<u8"),
    "F16": ("Float16", "<f2"),
    "F32": ("Float32", "<f4"),
    "F64": ("Float64", "<f8"),
    "BF16": ("BFloat16", "V2"),
}
BFLOAT16 = np.dtype("V2")
_CODE_OF = {np.dtype(numpy): code for code, (_, numpy) in TYPES.items()}


class Stored(NamedTuple):
    type: str
    shape: tuple
    data: bytes

    @classmethod
    def of(cls, array):
        if isinstance(array, Stored):
            return array
        return cls(TYPES[_CODE_OF[array.dtype]][0], array.shape, array.tobytes())

    @property
    def array(self):
        return np.frombuffer(self.data, dict(TYPES.values())[self.type]).reshape(self.shape)


def load(path):
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        length = int.from_bytes(data[:8], "little")
        header, body = json.loads(data[8 : 8 + length]), data[8 + length :]
        notes = header.pop("__metadata__", {})
        return {
            name: Stored(
                "Int4" if notes.get(name) == "Int4" else TYPES[entry["dtype"]][0],
                tuple(entry["shape"]),
                body[slice(*entry["data_offsets"])],
            )
            for name, entry in header.items()
        }
    data = data[:-17] if data[-17:-10] == b"crc_num" else data
    found = {}
    for value in message_class("Checkpoint").FromString(data).value:
        tensor = value.tensor
        before = found[value.tag].data if value.tag in found else b""
        shape = () if tensor.dims == [0] and tensor.tensor_content else tuple(tensor.dims)
        found[value.tag] = Stored(tensor.tensor_type, shape, before + tensor.tensor_content)
    return found


def save(path, tensors, *, checksum=False, notes=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: Stored.of(array) for name, array in tensors.items()}
    if path.suffix == ".ckpt":
        values = [
            {"tag": name, "tensor": {"dims": shape, "tensor_type": kind, "tensor_content": data}}
            for name, (kind, shape, data) in tensors.items()
        ]
        data = message_class("Checkpoint")(value=values).SerializeToString()
        path.write_bytes(data + (b"crc_num" + zlib.crc32(data).to_bytes(10, "big")) * checksum)
        return path
    codes = {name: code for code, (name, _) in TYPES.items()}
    header, body = {"__metadata__": {"format": "ms", **(notes or {})}}, b""
    for name, (kind, shape, data) in tensors.items():
        span = [len(body), len(body) + len(data)]
        header[name] = {"dtype": codes[kind], "shape": shape, "data_offsets": span}
        body += data
    if checksum:
        summed = b"".join(name.encode() + tensors[name].data for name in sorted(tensors))
        header["__metadata__"]["crc_num"] = str(zlib.crc32(summed))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return path


@dataclass(frozen=True)
class Cut:
    """A layout. Each entry of `map` is an axis, counted from the right, -1, or a tuple of axes."""

    mesh: tuple
    map: tuple
    opt: int = 0
    blocks: tuple = ()

    @property
    def axes(self):
        return [[a for a in (x if isinstance(x, tuple) else [x]) if a >= 0] for x in self.map]

    def replicas(self, rank):
        places = list(itertools.product(*map(range, self.mesh)))
        used = [-1 - axis for axes in self.axes for axis in axes]
        return [r for r, p in enumerate(places) if all(p[a] == places[rank][a] for a in used)]

    def shard(self, full, rank):
        place = list(itertools.product(*map(range, self.mesh)))[rank]
        for dim, axes in enumerate(self.axes):
            for axis in axes:
                parts = np.cumsum(self.blocks)[:-1] if self.blocks and not dim else None
                parts = self.mesh[-1 - axis] if parts is None else parts
                full = np.split(full, parts, dim)[place[-1 - axis]]
        if self.opt and full.ndim:
            replicas = self.replicas(rank)
            pieces = len(replicas) if self.opt < 0 else min(self.opt, len(replicas))
            full = np.split(full, pieces)[replicas.index(rank) % pieces]
        return full

    def message(self):
        is_nested = any(isinstance(entry, tuple) for entry in self.map)
        maps = [axes or [-1] for axes in self.axes] if is_nested else [self.map]
        replicas = self.replicas(0)
        return {
            "dev_matrix": [{"dim": self.mesh}],
            "tensor_map": [{"dim": m} for m in maps + [[]] * (is_nested and len(maps) == 1)],
            "param_split_shape": [{"dim": self.blocks}],
            "indices_offset": [{"dim": np.cumsum([0, *self.blocks])[:-1]}],
            "field": 0,
            "opt_weight_shard_step": replicas[1] if self.opt and replicas[1:] else 0,
            "opt_weight_shard_size": self.opt,
        }


def save_strategy(path, *stages):
    """A merged protobuf file. Each stage maps names to cuts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    items = [
        {"param_name": f"{number}-{name}", "parallel_layouts": cut.message()}
        for number, stage in enumerate(stages)
        for name, cut in stage.items()
    ]
    strategy = message_class("mindspore.straspb.ParallelStrategyMap")
    path.write_bytes(strategy(current_stage=1, parallel_layout_item=items).SerializeToString())
    return path


def slices(tensors, *stages):
    """What each rank holds. Tensors that no stage lists are whole everywhere."""
    listed = {name for stage in stages for name in stage}
    return [
        {
            name: Stored.of(stage[name].shard(full, rank) if name in stage else full)
            for name, full in tensors.items()
            if name in stage or name not in listed
        }
        for stage in stages
        for rank in range(math.prod(next(iter(stage.values())).mesh))
    ]


def save_run(folder, tensors, *stages, suffix=".safetensors", checksum=False):
    save_strategy(folder / "strategy" / "merged_strategy.ckpt", *stages)
    for rank, held in enumerate(slices(tensors, *stages)):
        path = folder / "checkpoint" / f"rank_{rank}" / f"net_rank_{rank}-1_10{suffix}"
        save(path, held, checksum=checksum)
    return folder


def rank_file(run, rank):
    [path] = (run / "checkpoint" / f"rank_{rank}").glob("*_rank_*")
    return path


def load_run(run, *, accumulators=True):
    count = len(list((run / "checkpoint").glob("rank_*")))
    ranks = (load(rank_file(run, rank)) for rank in range(count))
    return [
        {name: one for name, one in held.items() if accumulators or "accu_grads" not in name}
        for held in ranks
    ]


def edit(path, change, **options):
    """Save a weight file again, after `change` has had its tensors."""
    tensors = load(path)
    change(tensors)
    save(path, tensors, **options)


def noise(*shape, dtype="<f4", seed=0):
    """Random bits, so floats include NaN payloads and subnormals."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape)


def counting(*shape, start=0):
    return np.arange(start, start + math.prod(shape), dtype="<f4").reshape(shape)
