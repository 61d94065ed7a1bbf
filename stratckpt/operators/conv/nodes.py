"""The nodes that add halos to a rank's slice."""

from dataclasses import asdict

from stratckpt.operators.cluster import WORLD_GROUP
from stratckpt.operators.conv.exchange import W_DIM, LegacyExchange, LocalConvolution
from stratckpt.operators.graph import GraphBuilder, Value


def with_halos(graph: GraphBuilder, x: Value, local: LocalConvolution, *, legacy: bool) -> Value:
    if local.exchange is None:
        return x
    if not legacy:
        op, attrs = "NeighborExchangeV2", asdict(local.exchange)
        return graph.add(
            op, [x], [local.input_shape], graph.next_name(op), **attrs, group=WORLD_GROUP
        )
    exchange = LegacyExchange.of(local.exchange, x.shape)
    received = graph.add(
        "NeighborExchange",
        [graph.slice(x, box) for box in exchange.send_slices],
        exchange.recv_shapes,
        graph.next_name("NeighborExchange"),
        send_rank_ids=exchange.send_rank_ids,
        send_shapes=exchange.send_shapes,
        recv_rank_ids=exchange.recv_rank_ids,
        recv_shapes=exchange.recv_shapes,
        group=WORLD_GROUP,
    )
    for index, sender in enumerate(exchange.recv_rank_ids):
        piece = graph.item(received, index)
        joined = [piece, x] if sender < local.rank else [x, piece]
        x = graph.concat(joined, W_DIM, graph.next_name("Concat"))
    return x
