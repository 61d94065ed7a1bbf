"""The dx and dw pairs of a dump, and the collectives between them."""

from stratckpt.operators.dumps.pairing import Between, Pair, Pairing
from stratckpt.report.console import say, say_table
from stratckpt.text import counted, ranges


def document(pairing: Pairing) -> dict[str, object]:
    return {
        "nodes": pairing.nodes,
        "lazy_inline": pairing.lazy_inline,
        "dx_matmuls": [node.id for node in pairing.dx_matmuls],
        "pairs": [
            {
                "forward_unique_id": pair.forward_unique_id,
                "dx": pair.dx.id,
                "dw": pair.dw.id,
                "dx_name": pair.dx.full_name,
                "dw_name": pair.dw.full_name,
                "subgraph": pair.subgraph,
                "merged": pair.merged,
                "collectives": list(map(_collective_document, pair.between)),
            }
            for pair in pairing.pairs
        ],
        "unpaired": [node.id for _, node in pairing.unpaired],
        "unpaired_subgraphs": [subgraph for subgraph, _ in pairing.unpaired],
    }


def show(pairing: Pairing) -> None:
    rule = ", by the rule for lazy_inline" if pairing.lazy_inline else ""
    say(
        f"{counted(len(pairing.pairs), 'pair')} of dx and dw in {counted(pairing.nodes, 'node')}",
        rule,
    )
    subgraphs = [pair.subgraph for pair in pairing.pairs] + [name for name, _ in pairing.unpaired]
    several = len(set(subgraphs)) > 1
    for pair in pairing.pairs:
        say()
        _show_pair(pair, f" in @{pair.subgraph}" if several else "")
    if pairing.unpaired:
        say()
    for subgraph, node in pairing.unpaired:
        say(("unpaired ", "bold"), f"{node.id}  {node.full_name}", f" in @{subgraph}" * several)


def _show_pair(pair: Pair, place: str) -> None:
    say(("dx ", "bold"), f"{pair.dx.id}  {pair.dx.full_name}{place}")
    say(("dw ", "bold"), f"{pair.dw.id}  {pair.dw.full_name}", " (merged)" * pair.merged)
    if not pair.between:
        say("   no collective between them")
        return
    say_table(
        ("between", "collective", "ranks", "result", "dw can overlap it"),
        (
            (
                x.collective.id,
                x.collective.op,
                ranges(x.ranks, limit=4) or x.collective.primitive_attrs.get("group", ""),
                "" if x.collective.shape is None else x.collective.shape,
                "yes" if x.independent else "no: one needs the other",
            )
            for x in pair.between
        ),
        indent="   ",
    )


def _collective_document(between: Between) -> dict[str, object]:
    node = between.collective
    return {
        "node": node.id,
        "op": node.op,
        "instance_name": node.instance_name,
        "group": node.primitive_attrs.get("group"),
        "ranks": between.ranks,
        "dtype": node.dtype,
        "shape": node.shape,
        "independent": between.independent,
    }
