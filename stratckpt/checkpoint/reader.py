"""Reading any box of a tensor or a view, in bounded memory."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from stratckpt.checkpoint.arrays import Buffer, as_array, bytes_of, copy_transposed, index_of
from stratckpt.checkpoint.computed import Computed
from stratckpt.checkpoint.model import Copy, Tensor
from stratckpt.checkpoint.stored import OpenFiles
from stratckpt.checkpoint.view import Piece, Transfer, View
from stratckpt.core.box import Box
from stratckpt.storage.store import Extent
from stratckpt.weights.index import WeightFile

if TYPE_CHECKING:
    from stratckpt.checkpoint.checks.replicas import ReplicaCheck
    from stratckpt.weights.numbers import Array

# A gap between wanted bytes is read through if that is quicker than a read on each side of it.
_LOCAL_GAP_BYTES = 4 << 10
_REMOTE_GAP_BYTES = 1 << 20


class Reader:
    """One thread's buffers and open files. What a method returns is good until the next call."""

    def __init__(
        self,
        band_bytes: int,
        files: OpenFiles,
        allowed: Container[WeightFile] | None = None,
        replicas: "ReplicaCheck | None" = None,
    ) -> None:
        """Of a shard's copies, the first in an `allowed` file is read, and shown to `replicas`."""
        self.band_bytes = band_bytes
        self.local_gap_bytes = _LOCAL_GAP_BYTES
        self.files = files
        self.band = Buffer()
        self.other_band = Buffer()
        self._allowed = allowed
        self._replicas = replicas
        self._copy = bytearray()
        self._rows = Buffer()
        self._sources: dict[tuple[int, int], Buffer] = defaultdict(Buffer)
        """By depth, for views of views, and by the number of an operation's input."""

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.files.close()

    def read(self, tensor: Tensor, box: Box, into: Buffer | None = None) -> "Array":
        """The bit patterns of a box, as unsigned integers."""
        return as_array(self.read_bytes(tensor, box, into), box.shape, tensor.dtype.size)

    def read_bytes(self, tensor: Tensor, box: Box, into: Buffer | None = None) -> memoryview:
        size = tensor.dtype.size
        result = (into or self.band).view(box.size * size)
        if tensor.content is not None:
            result[:] = tensor.content[: len(result)]  # It has one element.
        elif isinstance(tensor, View | Computed):
            self.fill(tensor, box, as_array(result, box.shape, size), 0)
        else:
            for shard, copy in tensor.stored_pieces(box, self._allowed):
                part = box.intersect(shard)
                assert part is not None
                place = self._read_part(tensor, copy.file, shard, part, box, result)
                if self._replicas:
                    self._replicas.check(self, tensor, part, copy, place)
        return result

    def read_copies(
        self, tensor: Tensor, box: Box, copies: Iterable[tuple[Box, Copy]]
    ) -> bytearray:
        """A box from these shards' copies, unchecked, at the start of a buffer of its own.

        A bytearray is the one buffer that Python compares with `memcmp`.
        """
        if len(self._copy) < (nbytes := box.size * tensor.dtype.size):
            self._copy = bytearray(nbytes)
        result = memoryview(self._copy)[:nbytes]
        for shard, copy in copies:
            if part := box.intersect(shard):
                self._read_part(tensor, copy.file, shard, part, box, result)
        return self._copy

    def fill(self, tensor: Tensor, box: Box, out: "Array", depth: int = 0) -> None:
        """Like `read`, into any array of the box's shape."""
        if isinstance(tensor, View):
            if tensor.is_padded:
                out[...] = 0
            for piece in tensor.pieces_near(box):
                for transfer in piece.transfers(box):
                    self._fill_from_piece(piece, transfer, box, out, depth)
        elif isinstance(tensor, Computed):
            read = partial(self._source_values, depth=depth)
            tensor.compute(box, out, 2 * self.band_bytes, read)
        elif tensor.content is not None:
            out[...] = int.from_bytes(tensor.content, "little")
        else:
            for shard, copy in tensor.stored_pieces(box, self._allowed):
                part = box.intersect(shard)
                assert part is not None
                place = out[part.slices_in(box)] if box.shape else out
                self._fill_from_shard(tensor, copy.file, shard, part, place)
                if self._replicas:
                    self._replicas.check(self, tensor, part, copy, place)

    def _read_part(
        self, tensor: Tensor, file: WeightFile, shard: Box, part: Box, box: Box, result: memoryview
    ) -> "memoryview | Array":
        """Read a part of a shard into its place among the bytes of `box`. Returns that place."""
        size = tensor.dtype.size
        if part.is_run_of(shard) and part.is_run_of(box):
            place = result[part.offset_in(box) * size :][: part.size * size]
            return self.files.read(file, tensor.name, part.offset_in(shard) * size, place)
        out = as_array(result, box.shape, size)[part.slices_in(box)]
        self._fill_from_shard(tensor, file, shard, part, out)
        return out

    def _fill_from_shard(
        self, tensor: Tensor, file: WeightFile, shard: Box, part: Box, out: "Array"
    ) -> None:
        size, extents = tensor.dtype.size, file.index.tensors[tensor.name].extents
        start = part.offset_in(shard) * size
        if part.is_run_of(shard) and out.flags.c_contiguous:
            self.files.read(file, tensor.name, start, bytes_of(out))
            return
        run, stride = (count * size for count in _even_runs(part, shard))
        widest_gap = _REMOTE_GAP_BYTES if file.path.store.is_remote else self.local_gap_bytes
        if stride - run > widest_gap and len(extents) == 1:
            rows = out if out.flags.c_contiguous else self._rows.array(part, size)
            offset = file.index.data_start + extents[0].offset + start
            self.files.source(file).read_runs(bytes_of(rows), offset, run, stride)
            if rows is not out:
                out[...] = rows
            return
        for stretch in part.contiguous_in(shard).bands(self.band_bytes // size):
            if wanted := stretch.intersect(part):
                held = wanted.contiguous_in(stretch)
                rows = self._rows.array(held, size)
                self.files.read(file, tensor.name, held.offset_in(shard) * size, bytes_of(rows))
                out[wanted.slices_in(part)] = rows[wanted.slices_in(held)]

    def _fill_from_piece(
        self, piece: Piece, transfer: Transfer, box: Box, out: "Array", depth: int
    ) -> None:
        source_box, taken, placed = transfer
        place = index_of(piece.placed, placed, box)
        is_sliced = all(isinstance(entry, slice) for entry in place[:-1])
        if is_sliced and source_box.size == taken.size and not piece.transposes:
            # Only dims of length 1 come or go, so this reshape makes no copy.
            self.fill(piece.source, source_box, out[place].reshape(taken.shape), depth)
            return
        values = self._source_values(piece.source, source_box, depth=depth)
        values = values[index_of(piece.taken, taken, source_box)]
        order = [axis for axis in piece.axes if axis is not None]
        order += [axis for axis in range(values.ndim) if axis not in order]
        values = values.transpose(order).reshape(placed.shape)
        if is_sliced and piece.transposes:
            copy_transposed(out[place], values, self._rows)
        else:
            out[place] = values

    def _source_values(self, source: Tensor, box: Box, number: int = 0, *, depth: int) -> "Array":
        """The values of a box of a source tensor.

        The two halves of a fused weight ask for the same box in turn, and it is read once.
        """
        buffer = self._sources[depth, number]
        is_held = buffer.holds == (source, box)
        values = buffer.array(box, source.dtype.size)
        if not is_held:
            self.fill(source, box, values, depth + 1)
        buffer.holds = source, box
        return values


def remote_reads(
    tensor: Tensor, box: Box, allowed: Container[WeightFile], replicas: "ReplicaCheck | None"
) -> Iterator[tuple[WeightFile, Extent]]:
    """The ranges of remote files that a `Reader` reads for a box, but for thin columns."""
    for stored, wanted in tensor.origins(box):
        size = stored.dtype.size
        for piece in stored.stored_pieces(wanted, allowed) if stored.placements else ():
            part = wanted.intersect(piece[0])
            assert part is not None
            for shard, copy in (
                piece,
                *(replicas.witness(stored, part, piece[1]) if replicas else ()),
            ):
                if copy.file.path.store.is_remote and (own := part.intersect(shard)):
                    run, stride = _even_runs(own, shard)
                    if (stride - run) * size <= _REMOTE_GAP_BYTES:
                        rows = own.contiguous_in(shard)
                        place = stored.name, rows.offset_in(shard) * size, rows.size * size
                        yield from ((copy.file, at) for at in copy.file.index.ranges(*place))


def _even_runs(part: Box, shard: Box) -> tuple[int, int]:
    """The length and the spacing of `part`'s runs in a stored shard. Zeros if they are uneven."""
    cut = [dim for dim, (a, b) in enumerate(zip(part.shape, shard.shape, strict=True)) if a != b]
    if not cut or part.is_run_of(shard):
        return 0, 0
    dim = cut[-1]
    if not part.with_span(dim, shard.start[dim], shard.stop[dim]).is_run_of(shard):
        return 0, 0
    return prod(part.shape[dim:]), prod(shard.shape[dim:])
