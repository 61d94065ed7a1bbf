"""Runs generated graphs on numpy, with all ranks in step.

It reads a graph only through its JSON report, and shares no arithmetic with the inference.
"""

from functools import reduce
from itertools import product

import numpy as np

from stratckpt.report.infer.graph import document

COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
POINTWISE = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "RealDiv": np.divide,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Less": np.less,
    "Equal": np.equal,
    "Square": np.square,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: x**-0.5,
    "Cast": lambda x: x.astype(float),
    "AddN": lambda *xs: sum(xs),
    "BiasAdd": lambda x, bias: x + bias.reshape(-1, *[1] * (x.ndim - 2)),
}
REDUCTIONS = {"Sum": np.sum, "Mean": np.mean, "Max": np.max, "Min": np.min, "Prod": np.prod}
CLOCKWISE = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]


def shard(array, dev_matrix, tensor_map, rank, rows=()):
    """A rank's slice of a whole tensor. `rows` is a manual split."""
    coordinates = np.unravel_index(rank, dev_matrix)
    for dim, entry in enumerate(tensor_map):
        for axis in np.atleast_1d(entry):
            if axis != -1:
                parts = np.cumsum(rows)[:-1] if rows and dim == 0 else dev_matrix[-1 - axis]
                array = np.split(array, parts, dim)[coordinates[-1 - axis]]
    return array


def run(graphs, inputs):
    """Each rank's outputs, from each rank's graph and inputs."""
    mail = {}
    ranks = {
        rank: _evaluate(document(graph), feed, rank, mail)
        for rank, (graph, feed) in enumerate(zip(graphs, inputs, strict=True))
    }
    outputs = {}
    for _ in range(sum(len(graph.nodes) for graph in graphs) + 1):
        for rank in sorted(ranks.keys() - outputs.keys()):
            if (result := next(ranks[rank])) is not None:
                outputs[rank] = result
        if len(outputs) == len(ranks):
            assert not any(mail.values()), "a rank sent something that nobody received"
            return [outputs[rank] for rank in ranks]
    raise AssertionError(f"ranks {ranks.keys() - outputs.keys()} wait for ever")


def _evaluate(graph, feed, rank, mail):
    """Yields None while it waits for another rank, and then the outputs."""
    values = {}
    for described, array in zip(graph["inputs"], feed, strict=True):
        assert array.shape == described["shape"]
        values[described["id"]] = array
    for node in graph["nodes"]:
        op, attrs = node["op"], node["attrs"]
        operands = [values[x] if isinstance(x, str) else x for x in node["operands"]]
        if isinstance(attrs.get("group"), str):
            sends, senders, finish = _communication(op, operands, attrs, rank)
            for receiver, array in sends:
                mail.setdefault((rank, receiver), []).append(array)
            while not all(mail.get((sender, rank)) for sender in senders):
                yield None
            result = finish([mail[sender, rank].pop(0) for sender in senders])
        else:
            result = compute(op, operands, attrs)
        results = result if isinstance(result, list) else [result]
        assert tuple(x.shape for x in results) == node["shapes"], node
        values[node["id"]] = result
    yield [values[label] for label in graph["outputs"]]


def _communication(op, operands, attrs, rank):
    """What to send to whom, whom to wait for, and how to make the result from their messages."""
    if op == "NeighborExchange":
        assert tuple(x.shape for x in operands) == attrs["send_shapes"]
        return zip(attrs["send_rank_ids"], operands, strict=True), attrs["recv_rank_ids"], list
    [x] = operands
    if op == "NeighborExchangeV2":
        return _halo_exchange(x, attrs)
    group = attrs["group_rank_ids"]
    assert rank in group
    scatters = op in ("ReduceScatter", "AlltoAll")
    pieces = np.split(x, len(group), attrs.get("split_dim", 0)) if scatters else [x] * len(group)

    def finish(received):
        if "reduce" in attrs:
            return reduce(COMBINE[attrs["reduce"]], received)
        return np.concatenate(received, attrs.get("concat_dim", 0))

    return zip(group, pieces, strict=True), group, finish


def _halo_exchange(x, attrs):
    def edges(lens, shape):
        top, bottom, left, right = lens
        height, width = shape[2:]
        rows = {-1: slice(top), 1: slice(height - bottom, height)}
        columns = {-1: slice(left), 1: slice(width - right, width)}
        return rows, columns

    rows, columns = edges(attrs["send_lens"], x.shape)
    sends = [
        (receiver, x[..., rows.get(h, slice(None)), columns.get(w, slice(None))])
        for receiver, (h, w) in zip(attrs["send_rank_ids"], CLOCKWISE, strict=True)
        if receiver != -1
    ]
    sources = {r: step for r, step in zip(attrs["recv_rank_ids"], CLOCKWISE, strict=True) if r >= 0}

    def finish(received):
        top, bottom, left, right = attrs["recv_lens"]
        # A halo that never arrives stays NaN, and spoils the result.
        grown = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=np.nan)
        rows, columns = edges(attrs["recv_lens"], grown.shape)
        rows[0], columns[0] = slice(top, top + x.shape[2]), slice(left, left + x.shape[3])
        for (h, w), piece in zip(sources.values(), received, strict=True):
            assert grown[..., rows[h], columns[w]].shape == piece.shape
            grown[..., rows[h], columns[w]] = piece
        return grown

    return sends, list(sources), finish


def compute(op, operands, attrs):
    """An operator that needs no other rank. Several results come as a list."""
    x = operands[0]
    if op in POINTWISE:
        return POINTWISE[op](*operands)
    if op.startswith("Reduce"):
        axes = tuple(attrs.get("axis", ())) or None
        return REDUCTIONS[op[6:]](x, axes, keepdims=attrs.get("keep_dims", False))
    if "MatMul" in op:
        flags = (attrs.get("transpose_a"), attrs.get("transpose_b"))
        a, b = (m.swapaxes(-1, -2) if flag else m for m, flag in zip(operands, flags, strict=True))
        return a @ b
    match op:
        case "Conv2D" | "Conv2DTranspose" | "Conv2DBackpropInput":
            return convolve(*operands, **attrs)
        case "Conv2DFusion":
            x, weight = (array.transpose(0, 3, 1, 2) for array in operands[:2])
            return convolve(x, weight, **attrs).transpose(0, 2, 3, 1) + sum(operands[2:])
        case "Gather":
            return _gather(*operands, attrs["axis"], attrs.get("batch_dims", 0))
        case "EmbeddingLookup":
            rows = operands[1] - attrs["offset"]
            padded = np.concatenate([x, np.zeros_like(x[:1])])
            return padded[np.where((rows >= 0) & (rows < len(x)), rows, -1)]
        case "Softmax" | "LogSoftmax":
            shares = np.exp(x) / np.exp(x).sum(attrs["axis"], keepdims=True)
            return shares if op == "Softmax" else np.log(shares)
        case "LayerNorm":
            axes = tuple(range(attrs["begin_norm_axis"] % x.ndim, x.ndim))
            mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
            return [
                (x - mean) / (variance + 1e-7) ** 0.5 * operands[1] + operands[2],
                mean,
                variance,
            ]
        case "RmsNorm":
            rstd = ((x**2).mean(tuple(range(-operands[1].ndim, 0)), keepdims=True) + 1e-6) ** -0.5
            return [x * rstd * operands[1], rstd]
        case "Transpose":
            return x.transpose(attrs["perm"])
        case "Reshape":
            return x.reshape(attrs["shape"])
        case "ExpandDims":
            return np.expand_dims(x, attrs["axis"])
        case "StridedSlice":
            return x[tuple(map(slice, attrs["begin"], attrs["end"], attrs["strides"]))]
        case "Split":
            return np.split(x, attrs["output_num"], attrs["axis"])
        case "SplitWithOverlap":
            return _split_with_overlap(x, **attrs)
        case "Concat":
            arrays = [a for item in operands for a in (item if isinstance(item, list) else [item])]
            return np.concatenate(arrays, attrs["axis"])
        case "TupleGetItem":
            return x[attrs["index"]]
    raise NotImplementedError(op)


def convolve(x, weight, *, pad_mode, stride, dilation=(1, 1), group=1, output_shape=None, **attrs):
    """NCHW, tap by tap. With `output_shape`, the gradient with respect to such an input."""
    lengths = np.array((output_shape or x.shape)[2:])
    reach = np.multiply(dilation, np.subtract(weight.shape[2:], 1)) + 1
    pads = np.zeros((2, 2), int)
    if pad_mode == "same":
        total = np.maximum(0, (lengths - 1) // stride * stride + reach - lengths)
        pads = np.stack([total // 2, total - total // 2], 1)
    elif pad_mode == "pad":
        pads = np.reshape(attrs.get("pad_list", attrs.get("pad")), (2, 2))
    padded_lengths = lengths + pads.sum(1)
    counts = (padded_lengths - reach) // stride + 1
    filters = weight.reshape(group, -1, *weight.shape[1:])
    x = x.reshape(len(x), group, -1, *x.shape[2:])
    if output_shape:
        assert tuple(counts) == x.shape[3:], "the pads do not fit the input"
        result = np.zeros((len(x), group, weight.shape[1], *padded_lengths))
    else:
        x = np.pad(x, [(0, 0)] * 3 + pads.tolist())
        result = np.zeros((*x.shape[:2], filters.shape[1], *counts))
    for tap in product(*map(range, weight.shape[2:])):
        first = np.multiply(tap, dilation)
        read = (..., *map(slice, first, first + (counts - 1) * stride + 1, stride))
        if output_shape:
            result[read] += np.einsum("ngohw,goi->ngihw", x, filters[(..., *tap)])
        else:
            result += np.einsum("ngihw,goi->ngohw", x[read], filters[(..., *tap)])
    if output_shape:
        result = result[(..., *map(slice, pads[:, 0], pads[:, 0] + lengths))]
    return result.reshape(len(x), -1, *result.shape[3:])


def _gather(table, indices, axis, batch_dims):
    assert indices.min() >= 0
    if not batch_dims:
        return table.take(indices, axis)
    pairs = zip(table, indices, strict=True)
    return np.stack([_gather(*pair, axis - 1, batch_dims - 1) for pair in pairs])


def _split_with_overlap(x, split_dim, ratio, extend_top, extend_bottom):
    borders = -(-x.shape[split_dim] * np.cumsum([0, *ratio]) // sum(ratio))
    bounds = zip(borders[:-1] - extend_top, borders[1:] + extend_bottom, strict=True)
    return [x.take(range(start, stop), split_dim) for start, stop in bounds]
