"""The strategies that a search considers for a convolution."""

from collections.abc import Sequence

from stratckpt.operators.call import Call
from stratckpt.operators.conv.search import SearchCandidate
from stratckpt.report.console import say, say_table
from stratckpt.report.infer.parts import refusal_document, show_notes
from stratckpt.text import counted


def document(call: Call, candidates: Sequence[SearchCandidate]) -> dict[str, object]:
    return {
        "op": call.op,
        "devices": call.cluster.devices,
        "count": len(candidates),
        "first": candidates[0].strategy,
        "last": candidates[-1].strategy,
        "strategies": [x.strategy for x in candidates],
        "computation_costs": [x.computation for x in candidates],
        "communication_costs": [x.backward_communication for x in candidates],
        "weighted_communication_costs": [x.weighted_communication for x in candidates],
        "halo_refusals": [x.halo_refusal and refusal_document(x.halo_refusal) for x in candidates],
    }


def show(call: Call, candidates: Sequence[SearchCandidate]) -> None:
    count = "1 strategy" if len(candidates) == 1 else f"{len(candidates):,} strategies"
    say((call.op, "bold"), f" has {count} on {counted(call.cluster.stage_devices, 'device')}")
    say()
    doomed = any(x.halo_refusal for x in candidates)
    say_table(
        ("x", "weight", "computation", "communication", "fails later" if doomed else ""),
        (
            (
                *x.strategy,
                f"{x.computation:>11,}",
                f"{x.backward_communication:>13,}",
                x.halo_refusal.rule if x.halo_refusal else "",
            )
            for x in candidates
        ),
    )
    show_notes(
        [
            "Costs are the compiler's, in bytes. Its communication is all backward: it charges "
            "nothing for halos or the forward AllReduce."
        ]
    )
