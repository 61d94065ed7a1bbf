"""The steps, primitives and cost between two layouts."""

from dataclasses import asdict

from stratckpt.operators.redistribution.plan import Cost, Redistribution, Reshape
from stratckpt.operators.redistribution.steps import RedistributionStep
from stratckpt.report.console import say, say_table
from stratckpt.report.infer.parts import show_notes


def document(plan: Redistribution, element_size: int) -> dict[str, object]:
    unified = plan.unified
    return {
        "unified": unified
        and {
            "dev_matrix": unified.source.mesh.sizes,
            "shape": unified.shape,
            "from_map": unified.source.spelled_map,
            "to_map": unified.target.spelled_map,
        },
        "steps": [_step_document(step) for step in plan.steps],
        "primitives": plan.primitives,
        "cost": _figures(plan.cost),
        "search_cost": _figures(plan.cost.in_search(element_size)),
    }


def show(plan: Redistribution, element_size: int) -> None:
    sides = [("from", plan.source), ("to", plan.target)]
    rows: list[tuple[object, ...]]
    rows = [(name, x.shape, x.layout.mesh.sizes, x.layout.spelled_map) for name, x in sides]
    if unified := plan.unified:
        maps = f"{unified.source.spelled_map} to {unified.target.spelled_map}"
        refined = (unified.shape, unified.source.mesh.sizes)
        if plan.steps and any(row[1:3] != refined for row in rows):
            rows.append(("unified", *refined, maps))
    say_table(("layout", "shape", "device matrix", "tensor map"), rows)
    say()
    if not plan.moves:
        say("Every rank already holds its slice: there is nothing to do.")
        return
    say_table(("step", "what", "primitives"), map(_row, plan.moves))
    say()
    costs = {"in elements": plan.cost, "in bytes, with latency": plan.cost.in_search(element_size)}
    columns = ("forward", "backward", "computation", "memory")
    say_table(
        ("cost", *columns),
        ((name, *(f"{_figures(cost)[key]:,}" for key in columns)) for name, cost in costs.items()),
    )
    if not unified:
        show_notes(
            ["The layouts have no common refinement, so every rank gathers the whole tensor."]
        )


def _step_document(step: RedistributionStep) -> dict[str, object]:
    dims = {"split_dim": step.split_dim, "concat_dim": step.concat_dim}
    named = [dim for dim in dims.values() if dim is not None]
    place = dims if len(named) == 2 else {"dim": named[0]}
    return {"op": step.op, **place, "axis": step.axis, "count": step.count}


def _row(move: RedistributionStep | Reshape) -> tuple[str, str, str]:
    if isinstance(move, Reshape):
        return "Reshape", f"each slice to {list(move.shape)}", "Reshape"
    axis = f"axis {move.axis} ({move.count} ranks)"
    action = {
        "SplitByAxis": f"cut dim {move.split_dim} along {axis}",
        "ConcatByAxis": f"join dim {move.concat_dim} along {axis}",
        "PermuteByAxis": f"move {axis} from dim {move.concat_dim} to {move.split_dim}",
    }[move.op]
    return move.op, action, ", ".join(move.primitives)


def _figures(cost: Cost) -> dict[str, float]:
    """A cost's figures. Whole ones become integers, as far as a float holds them exactly."""
    figures = {**asdict(cost), "communication": cost.communication}
    return {key: int(x) if x == int(x) < 1 << 53 else float(x) for key, x in figures.items()}
