"""The weights that all of MindFormers' MCore networks share."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce

from stratckpt.models.family import Weight

OPTIONS = {"use_interleaved_weight_layout_mlp": True}


def norm(name: str, source: str, length: str = "hidden", when: str = "") -> Weight:
    return Weight(
        f"{name}.weight", {f"{source}.weight": length}, when=when, float32_when="pynative"
    )


def gated_mlp(name: str, source: str, length: str, *, is_cut: bool) -> tuple[Weight, Weight]:
    """A gated MLP's two weights. The rows of gate and up alternate: one group for each row."""
    return (
        Weight(
            f"{name}.linear_fc1.weight",
            {f"{source}.gate_proj.weight": length, f"{source}.up_proj.weight": length},
            "hidden",
            mp_dim=0 if is_cut else None,
            groups=length,
            grouped_per_rank_when="!use_interleaved_weight_layout_mlp !pynative",
            is_quantized=True,
        ),
        Weight(
            f"{name}.linear_fc2.weight",
            {f"{source}.down_proj.weight": "hidden"},
            length,
            mp_dim=1 if is_cut else None,
            is_quantized=True,
        ),
    )


def counter(name: str, when: str, length: str = "experts") -> Weight:
    """A statistic that the trainer keeps, and does not train."""
    return Weight(
        name,
        {"": length},
        when=when,
        on_expert_mesh=length == "experts",
        fsdp_ignores=True,
        is_trained=False,
        float32_when="",
    )


def renamed(weights: Iterable[Weight], names: Mapping[str, str]) -> list[Weight]:
    """`weights`, with these substitutions in the names of Hugging Face's tensors."""

    def substituted(name: str) -> str:
        return reduce(lambda text, pair: text.replace(*pair), names.items(), name)

    return [replace(w, rows={substituted(n): rows for n, rows in w.rows.items()}) for w in weights]


_FINAL_NORM = norm("decoder.final_layernorm", "model.norm")
ENDS = (
    Weight(
        "embedding.word_embeddings.weight",
        {"model.embed_tokens.weight": "vocabulary"},
        "hidden",
        mp_dim=0,
        stage="first",
        is_vocabulary=True,
        float32_when="pynative",
    ),
    replace(_FINAL_NORM, stage="last layer", when="!pynative"),
    replace(_FINAL_NORM, stage="last", when="pynative"),
    Weight(
        "output_layer.weight",
        {"lm_head.weight": "vocabulary"},
        "hidden",
        mp_dim=0,
        when="!tie_word_embeddings",
        stage="last",
        is_vocabulary=True,
    ),
)

LAYER_NORMS = (
    norm("input_layernorm", "input_layernorm"),
    norm("pre_mlp_layernorm", "post_attention_layernorm"),
)

MAX_LOGITS = replace(
    counter(
        "self_attention.core_attention.max_logits_val",
        "track_max_attention_logit !pynative",  # The pynative trainer's is not saved.
        "heads",
    ),
    mp_dim=0,
)

DENSE_MLP = gated_mlp("mlp", "mlp", "ffn", is_cut=True)

ROUTED_EXPERTS = (
    Weight(
        "mlp.router.weight",
        {"mlp.gate.weight": "experts"},
        "hidden",
        on_expert_mesh=True,
        float32_when="pynative",
    ),
    Weight(
        "mlp.experts.weight1",
        {
            "mlp.experts.*.gate_proj.weight": "expert_ffn",
            "mlp.experts.*.up_proj.weight": "expert_ffn",
        },
        "hidden",
        is_routed=True,
        on_expert_mesh=True,
        is_quantized=True,
    ),
    Weight(
        "mlp.experts.weight2",
        {"mlp.experts.*.down_proj.weight": "hidden"},
        "expert_ffn",
        is_routed=True,
        on_expert_mesh=True,
        is_quantized=True,
    ),
    counter("mlp.router.fi_accu", "gbs_aux_loss !pynative"),  # Unused and unsaved otherwise.
    counter("mlp.tokens_per_expert", "pynative"),
    counter("mlp.router.global_tokens_per_expert", "global_aux_loss pynative"),
    counter("mlp.router.ga_steps", "global_aux_loss pynative", "1"),
)

MTP = tuple(
    replace(weight, stage="last")
    for weight in (
        norm("enorm", "enorm"),
        norm("hnorm", "hnorm"),
        norm("final_layernorm", "shared_head.norm"),
        Weight(
            "eh_proj.weight",
            {"eh_proj.weight": "hidden"},
            "twice_hidden",
            unsharded_when="muon",
        ),
    )
)
