"""MindFormers' legacy Llama network."""

from dataclasses import replace

from stratckpt.models.family import Family, Refusal, Weight

_QKV = {"q": "q", "k": "kv", "v": "kv"}
_GATE, _UP = {"mlp.gate_proj.weight": "ffn"}, {"mlp.up_proj.weight": "ffn"}


def _norm(name: str, source: str) -> Weight:
    rows = {f"{source}.weight": "hidden"}
    return Weight(f"{name}.weight", rows, optimizer_shards="never", float32_when="")


def _projections(kind: str, columns: str | None, when: str) -> list[Weight]:
    """The weights, or the biases, of q, k and v: apart, and fused."""
    rows = {x: {f"self_attn.{x}_proj.{kind}": length} for x, length in _QKV.items()}
    apart = [
        Weight(f"attention.w{x}.{kind}", rows[x], columns, 0, f"!qkv_concat {when}") for x in rows
    ]
    fused = rows["q"] | rows["k"] | rows["v"]
    return [
        *apart,
        Weight(
            f"attention.w_qkv.{kind}", fused, columns, 0, f"qkv_concat {when}", groups="kv_heads"
        ),
    ]


FAMILY = Family(
    name="llama",
    architecture="LlamaForCausalLM",
    marks=["attention.wq.weight", "attention.w_qkv.weight"],
    defaults={
        "params_dtype": "float16",
        "vocab_size": 32000,
        "hidden_size": 4096,
        "multiple_of": 256,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-5,
        "hidden_act": "silu",
    },
    ends=(
        Weight(
            "model.tok_embeddings.embedding_weight",
            {"model.embed_tokens.weight": "vocabulary"},
            "hidden",
            mp_dim=0,
            stage="first",
            is_vocabulary=True,
            cut_unless_vocab_emb_dp=True,
            cut_by_cp_too=True,
            optimizer_shards="never",
        ),
        replace(_norm("model.norm_out", "model.norm"), stage="last"),
        Weight(
            "lm_head.weight",
            {"lm_head.weight": "vocabulary"},
            "hidden",
            mp_dim=0,
            when="!tie_word_embeddings",
            stage="last",
            is_vocabulary=True,
            cut_unless_vocab_emb_dp=True,
        ),
    ),
    attention=(
        _norm("attention_norm", "input_layernorm"),
        _norm("ffn_norm", "post_attention_layernorm"),
        *_projections("weight", "hidden", ""),
        *_projections("bias", None, "qkv_has_bias"),
        Weight("attention.wo.weight", {"self_attn.o_proj.weight": "hidden"}, "q", mp_dim=1),
        Weight("attention.wo.bias", {"self_attn.o_proj.bias": "hidden"}, when="attn_proj_has_bias"),
    ),
    dense=(
        Weight("feed_forward.w1.weight", _GATE, "hidden", 0, "!qkv_concat"),
        Weight("feed_forward.w3.weight", _UP, "hidden", 0, "!qkv_concat"),
        Weight("feed_forward.w_gate_hidden.weight", _GATE | _UP, "hidden", 0, "qkv_concat", "ffn"),
        Weight("feed_forward.w2.weight", {"mlp.down_proj.weight": "hidden"}, "ffn", mp_dim=1),
    ),
    layer_prefix="model.layers",
    trainers=["graph"],
    refusals=[Refusal("mlp_bias", [False], "MindFormers has no parameters for those biases")],
)
