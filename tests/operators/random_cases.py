"""Random operator cases of every family. Most are valid, and the rest are near misses."""

from itertools import permutations
from math import gcd, prod
from random import Random

from stratckpt.operators.family import families


def ops_of(op):
    """The operators of `op`'s family."""
    return [name for name, family in families().items() if family is families()[op]]


class Cases:
    def __init__(self, seed, devices):
        self.random = Random(f"{seed} {devices}")
        self.devices = devices

    def draw(self, family, **options):
        case = {"devices": self.devices, **getattr(self, family)(**options)}
        if self.chance(0.12) and (cuts := self.pick(*case["strategy"])):
            cuts[self.random.randrange(len(cuts))] = self.pick(1, 2, 3, 4)
        if self.chance(0.1):
            case.setdefault("prim_attrs", {})["repeated_num_in_dev_matrix_right_"] = False
        return case

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def cuts(self, count, full=False):
        """Parts per dim whose product divides the device count."""
        cuts, left = [1] * count, self.devices
        while left > 1 and count:
            factor = 3 if left % 3 == 0 else 2
            left //= factor
            if full or self.chance(0.75):
                cuts[self.random.randrange(count)] *= factor
        return cuts

    def shape(self, cuts):
        return [parts * self.pick(1, 2, 2, 3, 4) for parts in cuts]

    def tensor(self, *ndims):
        """Per dim, a length and its parts."""
        cuts = self.cuts(self.pick(*ndims))
        return list(zip(self.shape(cuts), cuts, strict=True))

    def matmul(self):
        op = self.pick("MatMul", "MatMul", "BatchMatMul", "MatMulExt", "BatchMatMulExt")
        batch = {"MatMul": 0, "BatchMatMul": self.pick(1, 2), "BatchMatMulExt": 1}.get(op)
        *lead, m, k, n = self.tensor(3 + (self.pick(0, 1, 2) if batch is None else batch))
        a, b = [*lead, m, k], [*lead, k, n]
        case = {"op": op, "attrs": {}}
        if op == "MatMulExt" and lead and self.chance(0.6):
            self.pick(a, b)[:1] = self.pick([], [(1, 1)])
        for key, dims in (("transpose_a", a), ("transpose_b", b)):
            if "Ext" not in op and self.chance(0.3):
                case["attrs"][key] = True
                dims[-2:] = dims[-1], dims[-2]
        case |= _tensors(a, b)
        if not lead and self.chance(0.2):
            cuts = self.cuts(2, full=True)
            case |= {"shapes": [[2 * self.devices] * 2] * 2, "strategy": [cuts, [*cuts]]}
        elif self.chance(0.25):
            rows = m[1] * self.pick(1, k[1], k[1], 2)
            case["out_strategy"] = [[*(parts for _, parts in lead), rows, n[1]]]
        return case

    def arithmetic(self, ops=("Add", "Sub", "Mul", "Maximum", "Minimum", "Less")):
        dims = self.tensor(1, 2, 3, 4)
        a, b = ([(1, 1) if self.chance(0.2) else dim for dim in dims] for _ in range(2))
        del self.pick(a, b)[: self.random.randrange(len(dims))]
        return {"op": self.pick(*ops), **_tensors(a, b)}

    def unary(self, ops=("ReLU", "Square", "Tanh")):
        return {"op": self.pick(*ops), **_tensors(self.tensor(1, 2, 3, 4))}

    def softmax(self):
        dims = self.tensor(2, 3, 4)
        axis = self.random.randrange(-len(dims), len(dims))
        if self.chance(0.8):
            dims[axis] = (dims[axis][0], 1)
        op = self.pick("Softmax", "LogSoftmax")
        return {"op": op, "attrs": {"axis": axis}, **_tensors(dims)}

    def bias(self):
        dims = self.tensor(2, 3, 4)
        return {"op": "BiasAdd", **_tensors(dims, dims[1:2])}

    def batch_norm(self):
        dims = self.tensor(2, 4, 4)
        attrs = {"is_training": self.chance(0.5)}
        return {"op": "BatchNorm", "attrs": attrs, **_tensors(dims, *[dims[1:2]] * 4)}

    def layer_norm(self):
        dims = self.tensor(2, 3, 4)
        first = self.random.randrange(1, len(dims))
        if self.chance(0.8):
            dims[first:] = [(length, 1) for length, _ in dims[first:]]
        start = self.random.randint(1, first)
        attrs = {"begin_norm_axis": self.pick(first, first - len(dims)), "begin_params_axis": start}
        return {"op": "LayerNorm", "attrs": attrs, **_tensors(dims, dims[start:], dims[start:])}

    def rms_norm(self):
        dims = self.tensor(2, 3, 4)
        return {"op": "RmsNorm", **_tensors(dims, dims[self.random.randrange(1, len(dims)) :])}

    def reduce(self):
        dims = self.tensor(1, 2, 3, 4)
        axes = self.random.sample(range(len(dims)), self.random.randint(0, len(dims)))
        return {
            "op": self.pick(*ops_of("ReduceSum")),
            "attrs": {"keep_dims": self.chance(0.5)},
            "extra": [[axis - self.pick(0, len(dims)) for axis in axes]],
            **_tensors(dims),
        }

    def transpose(self):
        dims = self.tensor(2, 3, 4)
        # The compiler drops a Transpose that changes nothing, so the first order is left out.
        order = list(self.pick(*list(permutations(range(len(dims))))[1:]))
        return {"op": "Transpose", "extra": [order], **_tensors(dims)}

    def reshape(self):
        dims = self.tensor(1, 3)  # Not 2: the compiler drops a Reshape that changes nothing.
        elements = prod(length for length, _ in dims)
        rows = self.pick(*(n for n in range(1, 65) if elements % n == 0))
        result = [rows, self.pick(-1, elements // rows)]
        case = {"op": "Reshape", "extra": [result], **_tensors(dims)}
        if self.chance(0.6):
            lengths = (rows, elements // rows)
            case["out_strategy"] = [list(map(gcd, lengths, self.cuts(2)))]
        return case

    def gather(self):
        mode = self.pick("plain", "batch_dims", "table", "table", "both", "both", "manual")
        n, q = self.pick(1, 2, 2, 2, 3), self.pick(1, 2, 2, 3)
        if mode in ("both", "manual"):
            n, q = 2, self.pick(1, 2, 2)
        axis = self.random.randrange(n) if mode == "plain" or self.chance(0.25) else 0
        cuts = self.cuts(n + q, full=self.chance(0.85))
        table, indices, case = cuts[:n], cuts[n:], {"op": "Gather", "int_inputs": [1]}
        if mode in ("plain", "batch_dims"):
            table[axis] = 1
        elif mode == "both" and q == 2:
            table = [prod(table), 1]
        elif mode != "both":
            table, indices = self.cuts(n, full=self.chance(0.7)), [1] * q
        if mode == "manual":
            indices[-1] = table[0]
        shapes = [self.shape(table), self.shape(indices)]
        if mode == "manual":
            rows = [self.random.randint(4, 9) for _ in range(table[0])]
            rows[0] += -sum(rows) % len(rows) if self.chance(0.8) else 0
            case["prim_attrs"], shapes[0][0] = {"manual_split": rows}, sum(rows)
        elif mode == "batch_dims":
            for both, first in ((shapes, 2 * indices[0]), ([table, indices], indices[0])):
                both[0].insert(0, first)
                both[1][0] = first
            case["attrs"], axis = {"batch_dims": 1}, axis + 1
        elif self.chance(0.6):  # Rows that a ReduceScatter can divide.
            shapes[0][0], shapes[1][0] = self.devices, self.devices
        if axis == 0 and self.chance(0.2):
            case["op"] = "EmbeddingLookup"
            case.setdefault("prim_attrs", {})["primitive_target"] = "CPU"
        elif axis == 0 and self.chance(0.25):
            case["out_strategy"] = [[indices[0] * self.pick(1, table[0]), *indices[1:], *table[1:]]]
        return {**case, "extra": [axis], "shapes": shapes, "strategy": [table, indices]}

    def convolution(self, transposed=False, legacy=False):
        batch, contracted, produced, h, w, more_h, more_w = self.cuts(7)
        parts = (1, w * more_w * more_h) if legacy else (h * more_h, w * more_w)
        mode = "same" if legacy else self.pick("same", "same", "pad", "pad", "valid")
        group = 2 if contracted * produced == 1 and not legacy and self.chance(0.15) else 1
        kernel = [self.pick(1, 2, 3, 3, 4, 5) for _ in parts]
        stride = [self.pick(1, 1, 2, 2, 3) for _ in parts]
        dilation = [1 if legacy else self.pick(1, 1, 1, 2) for _ in parts]
        wide, narrow, pads = [], [], []
        for n, k, s, d in zip(parts, kernel, stride, dilation, strict=True):
            reach, output = d * (k - 1) + 1, n * self.pick(2, 3, 4)
            front = self.random.randrange(reach) if mode == "pad" else 0
            back = self.random.randrange(reach) if mode == "pad" else 0
            if mode == "pad" and self.chance(0.7):
                back = max(0, reach - s - front + self.random.randrange(s))
            length = output * s + n * self.pick(0, 0, 0, 0, 1, -1)
            length += n * reach * (length + front + back < reach)
            wide.append(length)
            span = length + s - 1 if mode == "same" else length + front + back - reach + s
            narrow.append(span // s)
            pads += [front, back]
        taken, made = contracted * self.pick(1, 2), produced * self.pick(1, 2)
        filters = [taken * group, made] if transposed else [made * group, taken]
        attrs = {"out_channel": filters[0], "kernel_size": kernel, "pad_mode": mode}
        attrs |= {"stride": stride, "dilation": dilation, "group": group}
        case = {
            "op": self.pick(*ops_of("Conv2DTranspose")) if transposed else "Conv2D",
            "attrs": attrs | ({"pad": pads} if mode == "pad" else {}),
            "shapes": [[batch, taken * group, *(narrow if transposed else wide)], filters + kernel],
            "strategy": [
                [batch, contracted, *parts],
                [*([contracted, produced] if transposed else [produced, contracted]), 1, 1],
            ],
        }
        if transposed:
            case["extra"] = [[batch, made * group, *wide]]
        return case | ({"mindspore": "1.5"} if legacy else {})


def _tensors(*tensors):
    """Shapes and a strategy, from each tensor's pairs of a length and its parts."""
    return {
        "shapes": [[length for length, _ in dims] for dims in tensors],
        "strategy": [[parts for _, parts in dims] for dims in tensors],
    }
