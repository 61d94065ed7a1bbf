"""Qwen3-MoE: Qwen3's attention, and routed experts in every layer."""

from dataclasses import replace

from stratckpt.models.families import mcore, mcore_forward, mcore_keys, qwen3
from stratckpt.models.family import Family, Hub, Refusal
from stratckpt.models.forward import Keys, Setting, carried, fixed
from stratckpt.models.sizes import Sizes

_ALL_LAYERS = "MindFormers ignores it, and puts experts in every layer"


def _repairs(written: Keys, sizes: Sizes) -> Keys:
    keys: dict[str, object] = {}
    if "num_local_experts" in written:  # MindFormers does not read it, and takes 128.
        keys["num_experts"] = sizes.experts
    if sizes.keys.get("routed_scaling_factor") is None:  # The router cannot multiply by None.
        keys["routed_scaling_factor"] = 1.0
    if sizes.keys.get("num_experts_per_tok") == 1:  # The config requires it, but it is unused.
        keys["moe_router_pre_softmax"] = True
    return keys


FAMILY = Family(
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    marks=["mlp.experts.weight1"],
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": None,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "qkv_has_bias": False,
        "tie_word_embeddings": False,
    },
    options=mcore.OPTIONS,
    forward=(
        *qwen3.FORWARD,
        *mcore_forward.ROUTING,
        *fixed(moe_router_score_function="softmax", moe_router_enable_expert_bias=False),
        carried("num_attention_heads", 32),
        mcore_forward.activation(has_dense=False, has_experts=True),
        mcore_forward.Window(hub_key="sliding_window"),
        carried("num_experts_per_tok", 8),
        mcore_forward.Normalised(
            "norm_topk_prob", False, hub_key="norm_topk_prob", hub_default=False
        ),
        mcore_forward.ExpertGroups(),
        Setting(
            "routed_scaling_factor", 1.0, hub_default=1.0, scales=["mlp.experts.*.down_proj.weight"]
        ),
    ),
    job=replace(
        mcore_keys.JOB,
        ignored=(*mcore_keys.JOB.ignored, "n_group", "topk_group"),
        spellings={
            **mcore_keys.JOB.spellings,
            "n_group": "moe_router_num_groups",
            "topk_group": "moe_router_group_topk",
        },
        repairs=_repairs,
    ),
    ends=mcore.ENDS,
    attention=qwen3.FAMILY.attention,
    moe=mcore.ROUTED_EXPERTS,
    trainers=["graph"],
    hub=Hub(
        refusals=[
            qwen3.NO_OUTPUT_BIAS,
            Refusal("mlp_only_layers", [[]], _ALL_LAYERS),
            Refusal("decoder_sparse_step", [1], _ALL_LAYERS),
        ]
    ),
)
