"""A convolution's geometry along one dim. H and W follow the same rules, independently."""

from dataclasses import dataclass
from typing import NamedTuple


class Halo(NamedTuple):
    """The lengths that one part of a dim receives from its two neighbours, and its own pads."""

    before: int
    after: int
    front_pad: int
    back_pad: int


@dataclass(frozen=True)
class Window:
    name: str
    length: int
    output: int
    kernel: int
    """The kernel's extent, dilation included."""
    stride: int
    front_pad: int
    back_pad: int
    transposed: bool = False
    parts: int = 1

    @property
    def slice(self) -> int:
        return self.length // self.parts

    @property
    def output_slice(self) -> int:
        return self.output // self.parts

    @property
    def overlaps(self) -> bool:
        return self.kernel > self.stride

    @property
    def leftover(self) -> int:
        """The padded input past the kernel's last position."""
        return (self.front_pad + self.length + self.back_pad - self.kernel) % self.stride

    def halo(self, bias: int) -> Halo:
        """The halo of the part at this position, which MindSpore calls its rank bias.

        >>> Window("W", 16, 16, kernel=3, stride=1, front_pad=1, back_pad=1, parts=4).halo(0)
        Halo(before=0, after=1, front_pad=1, back_pad=0)
        """
        if self.parts == 1:
            return Halo(0, 0, self.front_pad, self.back_pad)
        is_first, is_last = bias == 0, bias == self.parts - 1
        kernel, stride = self.kernel, self.stride
        first_output, last_output = bias * self.output_slice, (bias + 1) * self.output_slice - 1
        # [start, stop) is the input that this part's outputs depend on.
        if self.transposed:
            start = 0 if is_first else ceil_div(first_output + self.front_pad - kernel + 1, stride)
            stop = self.length if is_last else (last_output + self.front_pad) // stride + 1
            front = first_output + self.front_pad - stride * start
            back = max(0, (stop - start - 1) * stride + kernel - self.output_slice - front)
        else:
            start = 0 if is_first else first_output * stride - self.front_pad
            stop = self.length if is_last else last_output * stride - self.front_pad + kernel
            front, back = self.front_pad * is_first, self.back_pad * is_last
        return Halo(bias * self.slice - start, stop - (bias + 1) * self.slice, front, back)

    def sent(self, bias: int) -> tuple[int, int]:
        """The lengths that this part sends to the parts before and after it."""
        return (
            self.halo(bias - 1).after if bias > 0 else 0,
            self.halo(bias + 1).before if bias < self.parts - 1 else 0,
        )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def output_length(length: int, kernel: int, stride: int, pads: tuple[int, int] = (0, 0)) -> int:
    return (length + sum(pads) - kernel) // stride + 1


def same_pads(length: int, kernel: int, stride: int) -> tuple[int, int]:
    """The pads that give ⌈length / stride⌉ outputs. The back gets any odd element.

    >>> same_pads(16, kernel=3, stride=2)
    (0, 1)
    """
    total = max(0, (ceil_div(length, stride) - 1) * stride + kernel - length)
    return total // 2, total - total // 2
