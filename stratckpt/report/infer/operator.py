"""One operator's layouts and communication."""

from stratckpt.core.layout import Layout
from stratckpt.operators.call import spelled
from stratckpt.operators.sharding import Operand, OperatorSharding
from stratckpt.report.console import say, say_table
from stratckpt.report.infer import halos
from stratckpt.report.infer.parts import show_notes
from stratckpt.text import counted, numbered, ranges


def document(sharding: OperatorSharding) -> dict[str, object]:
    call = sharding.call
    return {
        "op": call.op,
        "strategy": call.strategy,
        "devices": call.cluster.devices,
        "rank": call.cluster.rank,
        "dev_matrix": sharding.mesh.sizes,
        "repeats": sharding.repeats,
        "inputs": [
            {
                **_tensor(sharding, tensor),
                "mirror_group": sharding.mirror_group(tensor),
                "saved": layout_document(tensor.layout.squeezed()),
            }
            for tensor in sharding.inputs
        ],
        "outputs": [_tensor(sharding, tensor) for tensor in sharding.outputs],
        "forward": [
            {
                "op": step.op,
                **({"reduce": step.reduce} if step.reduce else {}),
                "group": sharding.group(step),
            }
            for step in sharding.forward
        ],
        **sharding.details,
        **({"ranks": halos.rank_documents(sharding.halos)} if sharding.halos else {}),
        "notes": sharding.notes,
    }


def layout_document(layout: Layout) -> dict[str, object]:
    return {"dev_matrix": layout.mesh.sizes, "tensor_map": layout.spelled_map}


def show(sharding: OperatorSharding) -> None:
    call, cluster = sharding.call, sharding.call.cluster
    stages = f" in {cluster.stages} stages" if cluster.stages > 1 else ""
    say(
        (call.op, "bold"),
        f" {spelled(call.strategy)} on {counted(cluster.devices, 'device')}",
        stages,
    )
    repeated = f", with {sharding.repeats} ranks repeating each piece of work"
    say(f"device matrix {list(sharding.mesh.sizes)}", repeated if sharding.repeats > 1 else "")
    say()
    say_table(
        ("tensor", "shape", "tensor map", "slice", f"on rank {cluster.rank}"),
        (
            (x.name, x.shape, x.layout.spelled_map, box.shape, box)
            for x in (*sharding.inputs, *sharding.outputs)
            for box in [x.box(cluster.local_rank)]
        ),
    )
    for tensor in sharding.outputs:
        if (mesh := tensor.layout.mesh) != sharding.mesh:
            say(f"{tensor.name} has a device matrix of its own, {list(mesh.sizes)}")
    say()
    say_table(
        ("input", "saved matrix", "saved map", "mirror group"),
        (
            (x.name, saved.mesh.sizes, saved.spelled_map, ranges(sharding.mirror_group(x), 4))
            for x in sharding.inputs
            for saved in [x.layout.squeezed()]
        ),
    )
    say()
    for step in sharding.forward:
        reduce = f" ({step.reduce})" if step.reduce else ""
        say(
            ("forward: ", "bold"),
            f"{step.op}{reduce} over {numbered('rank', sharding.group(step))}",
        )
    exchanges = sharding.halos and sharding.halos.exchanges
    if not sharding.forward:
        say(("forward: ", "bold"), "only the halo exchange" if exchanges else "no communication")
    for name, figures in sharding.details.items():
        say((f"{name}: ", "bold"), str(list(figures)))
    if sharding.halos and exchanges:
        say()
        halos.show(sharding.halos)
    show_notes(sharding.notes)


def _tensor(sharding: OperatorSharding, tensor: Operand) -> dict[str, object]:
    box = tensor.box(sharding.call.cluster.local_rank)
    return {
        "name": tensor.name,
        "shape": tensor.shape,
        **layout_document(tensor.layout),
        "slice_shape": box.shape,
        "slice_start": box.start,
    }
