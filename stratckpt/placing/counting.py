"""How many heads and experts a model has, from the shapes of its weights."""

from collections.abc import Iterable

from stratckpt.core.box import Shape
from stratckpt.jobs.constraints import Counts
from stratckpt.models import Weight


def counts_shown(weights: Iterable[tuple[Weight | None, Shape | None]]) -> Counts:
    """Solve the roles' named lengths from their shapes, and divide. Layers are not counted."""
    known = [
        (role, shape)
        for role, shape in weights
        if role and shape and not role.is_routed and len(shape) == 1 + bool(role.columns)
    ]
    lengths = {role.columns: shape[1] for role, shape in known if role.columns}
    for role, shape in sorted(known, key=lambda pair: len(pair[0].rows)):
        parts = list(role.rows.values())
        if len(unknown := set(parts) - lengths.keys()) == 1:
            [name] = unknown
            lengths[name] = (shape[0] - sum(lengths.get(x, 0) for x in parts)) // parts.count(name)

    def count(total: int | None, each: int | None) -> int | None:
        return total // each if total and each and each > 0 and total % each == 0 else None

    heads, kv_heads = (count(lengths.get(name), lengths.get("head")) for name in ("q", "kv"))
    if lengths.keys() >= {"mla_q", "mla_kv", "mla_v", "kv_latent", "kv_latent_and_rope"}:
        # What q has beyond k is one rotary part for each head.
        rotary = lengths["mla_q"] - (lengths["mla_kv"] - lengths["mla_v"])
        heads = count(rotary, lengths["kv_latent_and_rope"] - lengths["kv_latent"])
    return Counts(None, heads or lengths.get("heads"), kv_heads, lengths.get("experts"))
