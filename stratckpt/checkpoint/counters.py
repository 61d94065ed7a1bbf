"""The scalars that say how far training has come."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box, Shape
from stratckpt.errors import StratckptError
from stratckpt.storage.listing import each
from stratckpt.weights.dtypes import BY_NAME
from stratckpt.weights.index import WeightFile

GLOBAL_STEP, BATCH_SIZE = "global_step", "global_batch_size"
SAMPLES = "consumed_samples"
"""Only the pynative trainer counts them, so they show which trainer saved a run."""
COUNTERS: dict[str, tuple[str, Shape]] = {
    "epoch_num": ("Int64", ()),
    "step_num": ("Int64", ()),
    GLOBAL_STEP: ("Int32", (1,)),
    "loss_scale": ("Float32", ()),
    BATCH_SIZE: ("Int64", ()),
}
"""Each with the type and shape that MindFormers saves it in."""
EXTRAS = (SAMPLES, "ckpt_status", GLOBAL_STEP)
"""What `Checkpoint.extras` may have."""


_STRUCT_FORMATS = dict(
    zip(
        ["I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "F32", "F64"],
        "bhiqBHIQefd",
        strict=True,
    )
)
_read: WeakKeyDictionary[Tensor, bytes] = WeakKeyDictionary()
"""Many steps ask for a counter, and in a bucket each read is a request."""


def read_counter(checkpoint: Checkpoint, name: str) -> int | float | None:
    tensor = checkpoint.tensors.get(name)
    if not tensor or tensor.nbytes != tensor.dtype.size or tensor.dtype.code not in _STRUCT_FORMATS:
        return None
    if (data := tensor.content or _read.get(tensor)) is None:
        if not any(placement.is_complete for placement in tensor.placements):
            return None
        with Workers().reader() as reader:
            data = _read[tensor] = bytes(reader.read_bytes(tensor, Box.whole(tensor.shape)))
    value: int | float = struct.unpack(f"<{_STRUCT_FORMATS[tensor.dtype.code]}", data)[0]
    return value


def stored_values(checkpoint: Checkpoint, name: str) -> set[bytes]:
    """The distinct values among all stored copies of a one-element tensor."""
    tensor = checkpoint.tensors[name]
    files = [file for placement in tensor.placements for file in placement.files if file]

    def read(file: WeightFile) -> bytes:
        offset, length = file.index.tensors[name].extents[0]
        with file.path.open(file.status) as source:
            return bytes(source.read(file.index.data_start + offset, length))

    return set(each(read, files, checkpoint.path))


def whole_number(checkpoint: Checkpoint, name: str) -> int | None:
    """A counter, if it is there and counts."""
    value = read_counter(checkpoint, name)
    return int(value) if value is not None and value >= 0 and float(value).is_integer() else None


def global_step_of(checkpoint: Checkpoint) -> int | None:
    """The steps since training began. A file's name counts only those of its epoch or launch."""
    found = (whole_number(checkpoint, name) for name in (GLOBAL_STEP, "step_num"))
    return checkpoint.extras.get(GLOBAL_STEP, next((n for n in found if n is not None), None))


def counter_tensor(name: str, value: float) -> Tensor:
    type_name, shape = COUNTERS[name]
    dtype = BY_NAME[type_name]
    number = value if type_name == "Float32" else int(value)
    try:
        content = struct.pack(f"<{_STRUCT_FORMATS[dtype.code]}", number)
    except (struct.error, OverflowError):
        raise StratckptError(f"{name} is {value}, which {type_name} cannot hold") from None
    return Tensor(name, dtype, shape, has_layout=False, content=content)


def with_counters(checkpoint: Checkpoint, values: Mapping[str, float]) -> Checkpoint:
    """Supply counters that a checkpoint lacks. One that it has is never overridden."""
    tensors = dict(checkpoint.tensors)
    for name, value in values.items():
        if name not in COUNTERS:
            raise StratckptError(
                f"{name!r} is not a counter", hint=f"those are {', '.join(COUNTERS)}"
            )
        if not 0 <= value < 2**31 or (name != "loss_scale" and value != int(value)):
            raise StratckptError(f"{name} cannot be {value}")
        saved = read_counter(checkpoint, name)
        if saved is None:
            tensors[name] = counter_tensor(name, value)
        elif saved != value:
            raise StratckptError(
                f"it was saved with {name} {saved}, not {value:g}",
                where=checkpoint.path,
                hint="leave the option out: a resume needs the saved job's value",
            )
    return replace(checkpoint, tensors=tensors)
