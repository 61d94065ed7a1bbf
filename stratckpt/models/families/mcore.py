"""The weights that all of MindFormers' MCore networks share."""

from dataclasses import replace

from stratckpt.models.family import Weight

DEFAULTS = {
    "use_interleaved_weight_layout_mlp": True,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
}


def norm(name: str, source: str, length: str = "hidden", when: str = "") -> Weight:
    return Weight(
        f"{name}.weight", {f"{source}.weight": length}, when=when, float32_when="pynative"
    )


def gated_mlp(name: str, source: str, length: str, *, is_cut: bool) -> tuple[Weight, Weight]:
    """The rows of gate and up alternate, which is one group for each row."""
    return (
        Weight(
            f"{name}.linear_fc1.weight",
            {f"{source}.gate_proj.weight": length, f"{source}.up_proj.weight": length},
            "hidden",
            mp_dim=0 if is_cut else None,
            groups=length,
            grouped_per_rank_when="!use_interleaved_weight_layout_mlp !pynative",
        ),
        Weight(
            f"{name}.linear_fc2.weight",
            {f"{source}.down_proj.weight": "hidden"},
            length,
            mp_dim=1 if is_cut else None,
        ),
    )


def counter(name: str, when: str) -> Weight:
    return Weight(
        name, {"": "experts"}, when=when, on_expert_mesh=True, is_trained=False, float32_when=""
    )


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
    ),
    Weight(
        "mlp.experts.weight2",
        {"mlp.experts.*.down_proj.weight": "hidden"},
        "expert_ffn",
        is_routed=True,
        on_expert_mesh=True,
    ),
    counter("mlp.router.fi_accu", "gbs_aux_loss !pynative"),  # Unused and unsaved otherwise.
    counter("mlp.tokens_per_expert", "pynative"),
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
            optimizer_shards="not with Muon",
        ),
    )
)
