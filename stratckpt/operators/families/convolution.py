"""Convolutions, on the mesh [batch, contracted channels, H, W, produced channels]."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import ClassVar

from stratckpt.core.box import Shape
from stratckpt.core.layout import UNCUT
from stratckpt.operators.call import Call
from stratckpt.operators.conv.checks import checked_windows
from stratckpt.operators.conv.exchange import Halos
from stratckpt.operators.conv.nodes import with_halos
from stratckpt.operators.conv.window import Window, output_length, same_pads
from stratckpt.operators.errors import CaseError, Refused
from stratckpt.operators.family import Arrangement, Names, OperatorFamily, add_forward
from stratckpt.operators.graph import GraphBuilder, Value
from stratckpt.operators.sharding import Collective, OperatorSharding

_BATCH, _CONTRACTED, _H, _W, _PRODUCED = 4, 3, 2, 1, 0
_PAD_MODES = ("pad", "same", "valid")


class Conv2D(OperatorFamily):
    ops: ClassVar[Names] = ("Conv2D",)
    inputs = ("x", "weight")
    attributes = (
        *("out_channel", "kernel_size", "stride", "dilation", "group"),
        *("pad_mode", "pad", "pad_list", "mode", "data_format"),
    )
    transposed: ClassVar[bool] = False

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        for index, shape in enumerate(self.shapes):
            self.require_ndim(index, len(shape) == 4, "4")
        if self.attrs.get("data_format", "NCHW") != "NCHW" or self.attrs.get("mode", 1) != 1:
            raise Refused("data-format", f"{call.op} shards only in NCHW format, with mode 1")
        mode = self.attrs.get("pad_mode", "valid")
        self.pad_mode = _PAD_MODES[mode] if isinstance(mode, int) else mode.lower()
        self.group = self.attrs.get("group", 1)
        self.stride, self.dilation = self._spatial("stride"), self._spatial("dilation")
        self.channels = self._produced_channels()
        self.windows = (self._window(0), self._window(1))

    def output_shapes(self) -> Sequence[Shape]:
        return [(self.shapes[0][0], self.channels, *(window.output for window in self.windows))]

    def arrangement(self) -> Arrangement:
        x, weight = self.strategy
        order = -1 if self.transposed else 1
        produced, contracted = weight[:2][::order]
        if x[1] != contracted:
            raise Refused(
                "channel-cuts",
                f"x cuts its channels into {x[1]} parts, but weight into {contracted}",
            )
        if prod(weight[2:]) > 1:
            raise Refused("kernel-cut", f"the kernel's H and W are cut {list(weight[2:])}")
        if self.group > 1 and prod(weight) > 1:
            raise Refused("grouped-weight", f"with group {self.group}, the weight must be whole")
        if self.call.legacy and prod(x[1:]) > 1 and max(self.group, *self.dilation) > 1:
            raise Refused(
                "1.5-attributes", "with dilation or groups, MindSpore 1.5 cuts only the batch dim"
            )
        self._cut_windows()
        return Arrangement(
            (*x, produced),
            [[_BATCH, _CONTRACTED, _H, _W], [*[_PRODUCED, _CONTRACTED][::order], UNCUT, UNCUT]],
            [[_BATCH, _PRODUCED, _H, _W]],
            [Collective("AllReduce", (_CONTRACTED,), "sum")],
        )

    def shard(self) -> OperatorSharding:
        sharding = self.shard_unchecked()
        assert sharding.halos
        sharding.halos.check()
        return sharding

    def shard_unchecked(self) -> OperatorSharding:
        """Shard without halo checks, which the compiler makes only when it rewrites the graph."""
        sharding = super().shard()
        _, _, [h_axis], [w_axis] = sharding.inputs[0].layout.tensor_map
        halos = Halos(
            self.call.cluster,
            sharding.mesh,
            (h_axis, w_axis),
            self._cut_windows(),
            sharding.input_slices[0],
            sharding.output_slices[0],
            self.call.legacy,
        )
        return replace(sharding, halos=halos)

    @classmethod
    def variants(cls, call: Call) -> Iterator[Call]:
        x, weight = call.shapes
        kernel = call.strategy[1][2:]  # The smallest kernel that its cuts divide.
        attrs = {"pad_mode": "same", "output_shape": x}
        yield replace(call, shapes=(x, weight[:2] + kernel), attrs=attrs)

    def build(
        self, graph: GraphBuilder, sharding: OperatorSharding, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        assert sharding.halos
        x, weight = inputs
        local = sharding.halos.of(self.call.cluster.rank)
        padded = with_halos(graph, x, local, legacy=self.call.legacy)
        attrs = {
            "out_channel": weight.shape[0],
            "kernel_size": weight.shape[2:],
            "stride": self.stride,
            "dilation": self.dilation,
            "group": self.group,
            "pad_mode": "pad" if sharding.halos.exchanges else self.pad_mode,
            "pad_list": local.pad_list,
        }
        if self.transposed:
            attrs["output_shape"] = local.output_shape
        name = graph.next_name(self.call.op) if local.exchange else graph.naming.instance
        partial = graph.add(self.call.op, [padded, weight], [local.output_shape], name, **attrs)
        return [add_forward(graph, sharding, partial, graph.naming.forward(0))]

    def _cut_windows(self) -> tuple[Window, Window]:
        height, width = (
            replace(window, parts=parts)
            for window, parts in zip(self.windows, self.strategy[0][2:], strict=True)
        )
        return checked_windows((height, width), self.pad_mode, legacy=self.call.legacy)

    def _spatial(self, key: str, default: int | Shape = 1) -> Shape:
        """An attribute for H and W, from one number, two, or four that begin with N and C."""
        value = self.attrs.get(key, default)
        if isinstance(value, int):
            return (value, value)
        if any(number != 1 for number in value[:-2]):
            raise CaseError(f"{key} is {list(value)}; expected 1 on N and C")
        return tuple(value[-2:])

    def _produced_channels(self) -> int:
        x, weight = self.shapes
        filters, kernel = weight[0], weight[2:]
        if (self.attrs.get("out_channel", filters), self._spatial("kernel_size", kernel)) != (
            filters,
            kernel,
        ):
            raise CaseError(
                f"out_channel or kernel_size contradicts the weight's shape, {list(weight)}",
                hint="leave them out: they follow from that shape",
            )
        taken, produced = (weight[1] * self.group, filters)[:: -1 if self.transposed else 1]
        if x[1] != taken or filters % self.group:
            raise CaseError(
                f"a weight of shape {list(weight)} with group {self.group} does not fit "
                f"x's {x[1]} channels"
            )
        return int(produced)

    def _geometry(self, index: int, length: int) -> Window:
        """The forward convolution of an input of this length."""
        name, stride = "HW"[index], self.stride[index]
        kernel = self.dilation[index] * (self.shapes[1][2 + index] - 1) + 1
        given = self.attrs.get("pad_list", self.attrs.get("pad", 0))
        sides = [given] * 4 if isinstance(given, int) else given
        if self.pad_mode != "pad" and "pad_list" not in self.attrs and any(sides):
            raise CaseError(f"pad is {given} in {self.pad_mode} mode", hint='set pad_mode to "pad"')
        pads = {
            "pad": (sides[2 * index], sides[2 * index + 1]),
            "same": same_pads(length, kernel, stride),
            "valid": (0, 0),
        }[self.pad_mode]
        output = output_length(length, kernel, stride, pads)
        if output < 1:
            raise CaseError(f"a kernel of {kernel} does not fit in {name}, which is {length}")
        return Window(name, length, output, kernel, stride, *pads)

    def _window(self, index: int) -> Window:
        return self._geometry(index, self.shapes[0][2 + index])


class Conv2DTranspose(Conv2D):
    """The gradient of a convolution whose input has the shape `output_shape`."""

    ops = ("Conv2DTranspose", "Conv2DBackpropInput")
    constants = ("output_shape",)
    transposed = True

    def _window(self, index: int) -> Window:
        x = self.shapes[0]
        if (result := self.attrs.get("output_shape")) is None:
            raise CaseError(
                f"{self.call.op} needs its output shape",
                hint='give it as "extra": [[N, C, H, W]], or --attr output_shape=N,C,H,W',
            )
        forward = self._geometry(index, result[2 + index])
        if (*result[:2], forward.output) != (x[0], self.channels, x[2 + index]):
            raise CaseError(
                f"convolving an output of shape {list(result)} with this weight would not give "
                f"x's shape, {list(x)}"
            )
        return replace(forward, length=forward.output, output=forward.length, transposed=True)
