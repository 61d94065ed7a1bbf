"""Which cuts of H and W the compiler accepts, in 2.10 and in 1.5.

Each check returns the H and W windows of the convolution that a rank runs. A dim that exchanges no
halos is returned as an uncut window, as long as one rank's slice.
"""

from dataclasses import replace

from stratckpt.operators.conv.window import Window
from stratckpt.operators.errors import Refused

Windows = tuple[Window, Window]


def checked_windows(windows: Windows, pad_mode: str, *, legacy: bool) -> Windows:
    if all(window.parts == 1 for window in windows):
        return windows
    for window in windows:
        if window.output % window.parts:
            raise Refused(
                "output-indivisible",
                f"the output's {window.name} is {window.output}, "
                f"which {window.parts} parts do not divide",
            )
    if pad_mode == "valid":
        return _valid_mode(windows)
    if legacy:
        return _legacy(windows, pad_mode)
    if windows[0].transposed:
        return windows
    height, width = map(_trimmed, windows) if pad_mode == "pad" else windows
    cut = [window for window in (height, width) if window.parts > 1]
    for window in cut:
        _check_overlapping(window) if window.overlaps else _check_disjoint(window)
    if any(window.overlaps for window in cut):
        return height, width
    # Without halos the compiler keeps the original node, whose pads are not trimmed.
    return _without_exchange(windows[0]), _without_exchange(windows[1])


def _valid_mode(windows: Windows) -> Windows:
    for window in windows:
        if window.transposed:
            raise Refused("valid-mode", "a transposed convolution in valid mode cannot cut H or W")
        if window.overlaps and window.parts > 1:
            raise Refused(
                "valid-mode",
                f"{window.name} is cut, but its kernel of {window.kernel} exceeds its stride of "
                f"{window.stride}, and valid mode exchanges no halos",
                hint='use pad_mode "same" or "pad"',
            )
        if not window.overlaps:  # The compiler checks this even for a dim that is not cut.
            _check_stride_divides_slice(window, "valid-mode")
    return _without_exchange(windows[0]), _without_exchange(windows[1])


def _check_disjoint(window: Window) -> None:
    if window.front_pad or window.back_pad:
        raise Refused(
            "small-kernel",
            f"{window.name} is cut and its kernel of {window.kernel} is within its stride of "
            f"{window.stride}, so it must have no pads; "
            f"it has {window.front_pad} and {window.back_pad}",
        )
    _check_stride_divides_slice(window, "small-kernel")


def _check_stride_divides_slice(window: Window, rule: str) -> None:
    if window.slice % window.stride:
        raise Refused(
            rule,
            f"stride {window.stride} does not divide the slice's {window.name} of {window.slice}",
        )


def _check_overlapping(window: Window) -> None:
    if window.leftover:
        raise Refused(
            "stride-alignment",
            f"{window.name} is cut, but the kernel's last position leaves {window.leftover} of "
            "the padded input unread",
        )


def _legacy(windows: Windows, pad_mode: str) -> Windows:
    height, width = windows
    if pad_mode == "pad":
        raise Refused("1.5-pad-mode", "MindSpore 1.5 cannot cut H or W in pad mode")
    if height.parts > 1 and (height.overlaps or height.transposed):
        raise Refused("1.5-height", "MindSpore 1.5 exchanges halos on W only, and H is cut")
    if width.transposed:
        if width.output != width.length * width.stride:
            raise Refused(
                "1.5-transposed",
                f"the output's W is {width.output}; MindSpore 1.5 needs the input's times the "
                f"stride, {width.length * width.stride}",
            )
    else:
        for window in windows:
            if window.parts > 1 and not window.overlaps:
                _check_stride_divides_slice(window, "small-kernel")
        if width.parts > 1 and width.overlaps:
            _check_legacy_overlap(width)
    return _without_exchange(height), width if width.overlaps else _without_exchange(width)


def _check_legacy_overlap(width: Window) -> None:
    overlap = width.kernel - width.stride
    requirements = {
        f"stride {width.stride} to divide W, which is {width.length}": (
            width.length % width.stride == 0
        ),
        f"a slice wider than {(overlap + 1) // 2}; it is {width.slice}": (
            width.slice > (overlap + 1) // 2
        ),
        "the kernel to exceed the stride by more than 1": overlap != 1,
    }
    if unmet := [text for text, met in requirements.items() if not met]:
        raise Refused("1.5-width", f"to cut W, MindSpore 1.5 needs {unmet[0]}")


def _trimmed(window: Window) -> Window:
    """`window` without the back padding that the kernel never reaches."""
    return replace(window, back_pad=max(0, window.back_pad - window.leftover))


def _without_exchange(window: Window) -> Window:
    return replace(window, length=window.slice, output=window.output_slice, parts=1)
