"""A convolution's halos: every rank's lists, and a picture of the grid."""

from dataclasses import asdict

from stratckpt.operators.conv.exchange import Halos, LegacyExchange, LocalConvolution
from stratckpt.report.console import say, say_table

MAX_LISTED_RANKS = 4096
_MAX_DRAWN = 5


def rank_documents(halos: Halos) -> list[dict[str, object]]:
    ranks = halos.cluster.stage_ranks
    listed = ranks if len(ranks) <= MAX_LISTED_RANKS else [halos.cluster.rank]
    return [
        {
            "rank": local.rank,
            "rank_bias": local.rank_bias,
            "exchange": _exchange_document(halos, local),
            "pad_list": local.pad_list,
            "conv_input_shape": local.input_shape,
            "conv_output_shape": local.output_shape,
        }
        for local in map(halos.of, listed)
    ]


def show(halos: Halos) -> None:
    local = halos.of(halos.cluster.rank)
    say(("halos: ", "bold"), "H runs down and W across; +n is received, (n) is padding")
    for line in _picture(halos, local):
        say(line)
    say()
    if local.exchange is None:
        say(f"rank {local.rank} exchanges nothing")
    elif halos.legacy:
        legacy = LegacyExchange.of(local.exchange, halos.input_slice)
        sends = zip(legacy.send_rank_ids, legacy.send_shapes, legacy.send_slices, strict=True)
        receipts = zip(legacy.recv_rank_ids, legacy.recv_shapes, strict=True)
        say_table(
            ("NeighborExchange", "rank", "shape", "strided slice"),
            [("send", *row) for row in sends] + [("receive", *row, "") for row in receipts],
        )
    else:
        exchange = local.exchange
        say_table(
            ("NeighborExchangeV2", "top, bottom, left, right", "ranks, clockwise from the top"),
            [
                ("send", exchange.send_lens, exchange.send_rank_ids),
                ("receive", exchange.recv_lens, exchange.recv_rank_ids),
            ],
        )
    say(
        f"rank {local.rank} convolves {list(local.input_shape)} with pads {list(local.pad_list)} "
        f"into {list(local.output_shape)}"
    )


def _exchange_document(halos: Halos, local: LocalConvolution) -> dict[str, object] | None:
    if local.exchange is None:
        return None
    if not halos.legacy:
        return asdict(local.exchange)
    legacy = LegacyExchange.of(local.exchange, halos.input_slice)
    slices = [{"begin": x.start, "end": x.stop, "strides": (1,) * 4} for x in legacy.send_slices]
    return {**asdict(legacy), "send_slices": slices}


def _picture(halos: Halos, own: LocalConvolution) -> list[str]:
    rows, columns = (
        _drawn(halos.mesh.size(axis), bias)
        for axis, bias in zip(halos.axes, own.rank_bias, strict=True)
    )
    grid = [
        [
            ("", "…", "")
            if row is None or column is None
            else _cell(halos.of(halos.rank_at(row, column)))
            for column in columns
        ]
        for row in rows
    ]
    widths = [
        max(len(line) for cell in column for line in cell) + 2 for column in zip(*grid, strict=True)
    ]

    def border(left: str, middle: str, right: str) -> str:
        return left + middle.join("─" * width for width in widths) + right

    lines: list[str] = []
    for cells in grid:
        lines.append(border(*"├┼┤") if lines else border(*"┌┬┐"))
        for texts in filter(any, zip(*cells, strict=True)):
            lines.append(f"│{'│'.join(map(str.center, texts, widths))}│")
    return [*lines, border(*"└┴┘")]


def _drawn(parts: int, own: int) -> list[int | None]:
    """The positions to draw. Of many, only the ends and the rank's own, with None for a gap."""
    if parts <= _MAX_DRAWN:
        return list(range(parts))
    inner = min(max(own, 1), parts - 2)
    return [0, *[None] * (inner > 1), inner, *[None] * (inner < parts - 2), parts - 1]


def _cell(local: LocalConvolution) -> tuple[str, str, str]:
    received = local.exchange.recv_lens if local.exchange else (0,) * 4
    top, bottom, left, right = (
        f"{f'+{halo}' if halo else ''}{f'({pad})' if pad else ''}"
        for halo, pad in zip(received, local.pad_list, strict=True)
    )
    side = max(len(left), len(right))
    return top, f"{left:<{side}} r{local.rank} {right:>{side}}", bottom
