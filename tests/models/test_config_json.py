import pytest

from stratckpt.errors import StratckptError
from stratckpt.models.config_json import description_of
from tests.models.support import RELEASED_YARN, YARN, config, job
from tests.views.huggingface.draws import CARRIED, OTHERS, PLAIN


def described(family, keys, base=None):
    return description_of(job(family, **PLAIN.get(family, {}) | keys), base)


@pytest.mark.parametrize("family", PLAIN)
def test_it_states_what_transformers_can_follow(family):
    """The opt-in test of logits runs these same draws in both libraries."""
    assert not [keys for keys in CARRIED[family] if described(family, keys).unstated]
    assert not [keys for keys in OTHERS[family] if not described(family, keys).unstated]


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("qwen3", {"window_size": [7, 0]}, {"sliding_window": 8, "max_window_layers": 0}),
        (
            "qwen3",
            {"rms_norm_eps": "1e-5", "eos_token_id": 2},
            {"rms_norm_eps": 1e-5, "eos_token_id": 2},
        ),
        (
            "deepseek_v3",
            {"n_group": 0},
            {"n_group": 1, "num_key_value_heads": 4, "topk_method": "noaux_tc"},
        ),
        ("deepseek_v3", {"moe_shared_expert_intermediate_size": 24}, {"n_shared_experts": 2}),
        ("deepseek_v4", {"qk_layernorm": True}, {"swiglu_limit": 65504}),
        ("deepseek_v4", {"qk_layernorm": True, "hidden_act": "fusedswiglu"}, {"swiglu_limit": 10}),
        ("llama", {"qkv_has_bias": True}, {"model_type": "qwen2", "max_position_embeddings": 48}),
        ("llama", {"extend_method": "NTK", "scaling_factor": 2}, {"rope_theta": 20000}),
        (
            "llama",
            {"extend_method": "PI", "scaling_factor": 2},
            {"rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2}},
        ),
    ],
)
def test_a_jobs_keys_in_transformers_terms(family, keys, expected):
    description = described(family, keys)
    assert description.config.items() >= expected.items() and not description.unstated


@pytest.mark.parametrize("pad", ["None", -1, 32])
def test_an_id_that_names_no_token_is_left_out(pad):
    assert "pad_token_id" not in described("qwen3", {"pad_token_id": pad}).config


def test_a_job_that_starts_from_a_release_changes_nothing_in_it():
    base = {"model_type": "kimi_k2", "rope_scaling": RELEASED_YARN, "n_group": 1, "topk_group": 1}
    description = description_of(job("deepseek_v3", qk_layernorm=True, **base), base)
    assert description.config.items() >= base.items()
    assert not (description.replaced or description.factors or description.unstated)


def test_the_job_decides_against_the_model():
    base = {"model_type": "qwen3", "layer_types": ["sliding_attention"] * 32, "rope_scaling": YARN}
    base |= {"use_sliding_window": True, "max_window_layers": 0}
    found = description_of(job("qwen3", num_hidden_layers=2), base).config
    assert (found["num_hidden_layers"], found["use_sliding_window"]) == (2, False)
    assert not found.keys() & {"layer_types", "rope_scaling"}


def test_both_spellings_are_one_model():
    newer = {"rope_parameters": {**YARN, "rope_theta": 5}, "num_local_experts": 4}
    older = {"rope_scaling": YARN, "rope_theta": 5, "num_experts": 4}
    a, b = config("qwen3_moe", **newer), config("qwen3_moe", **older)
    assert (a.forward, a.given) == (b.forward, b.given) and a.forward["rope_theta"] == 5


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": "high"},
        {"rope_theta": float("nan")},
        {"rope_scaling": 4},
        {"rope_scaling": {"type": "yarn"}},
        {"sliding_window": 1.5},
        {"compress_ratios": [[3]]},
    ],
)
def test_a_value_that_is_none_of_its_kind_is_named(keys):
    with pytest.raises(StratckptError, match=f"{next(iter(keys))}|factor"):
        config("deepseek_v4", **keys)
