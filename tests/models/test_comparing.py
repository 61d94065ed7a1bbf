import pytest

from stratckpt.models import Model
from stratckpt.models.comparing import differences, keys_to_import
from tests.models.support import RELEASED_YARN, YARN, config, job

LATENT = {"qk_layernorm": True}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("family", "stated", "theirs", "expected"),
    [
        (
            "qwen3",
            {"seq_length": 9, "max_position_embeddings": 9},
            {"rope_theta": 5},
            {"rope_theta": 5},
        ),
        ("qwen3", {}, {"hidden_act": "gelu_pytorch_tanh"}, {"hidden_act": "gelu"}),
        (
            "qwen3_moe",
            {"routed_scaling_factor": 1},
            {"num_experts_per_tok": 1},
            {"num_experts_per_tok": 1, "moe_router_pre_softmax": True},
        ),
        ("deepseek_v3", LATENT, {}, {"rotary_scaling_factor": 1}),
        (
            "deepseek_v3",
            {**LATENT, "position_embedding_type": "yarn", "max_position_embeddings": 163840},
            {"rope_scaling": RELEASED_YARN},
            {"rope_scaling": RELEASED_YARN | {"beta_fast": 32, "beta_slow": 1}},
        ),
        (
            "llama",
            {"rms_norm_eps": 1e-6},
            {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 5},
            {"theta": 5, "extend_method": "LLAMA3", "scaling_factor": LLAMA3}
            | {"max_position_embedding": 65536},
        ),
    ],
)
def test_the_keys_that_a_job_lacks(family, stated, theirs, expected):
    assert keys_to_import(job(family, **stated), config(family, **theirs)) == expected
    assert not differences(job(family, **stated | expected), config(family, **theirs))


@pytest.mark.parametrize(
    ("family", "stated", "theirs", "key", "can_be_mended"),
    [
        ("qwen3", {"rotary_base": 7}, {}, "rope_theta", True),
        ("qwen3", {}, {"rope_scaling": YARN}, "rope_scaling", False),
        ("qwen3", {}, {"use_sliding_window": True}, "window_size", False),
        ("llama", {"extend_method": "PI", "scaling_factor": 2}, {}, "rope_scaling", True),
        ("qwen3", {}, {"hidden_act": "relu"}, "hidden_act", False),
        ("llama", {}, {"hidden_act": "gelu"}, "hidden_act", False),
        (
            "deepseek_v3",
            {"position_embedding_type": "rope"},
            {"rope_scaling": RELEASED_YARN},
            "rope_scaling",
            True,
        ),
        ("deepseek_v3", {}, {"rope_scaling": YARN}, "rope_scaling", False),
        ("deepseek_v3", {"num_experts_per_tok": 4}, {"num_experts_per_tok": 4}, "n_group", False),
        ("deepseek_v4", {}, {"hc_eps": 0.1}, "hc_eps of the mixing", False),
    ],
)
def test_what_an_import_may_not_change(family, stated, theirs, key, can_be_mended):
    found = {one.key: one for one in differences(job(family, **stated), config(family, **theirs))}
    assert (found[key].is_stated, bool(found[key].keys)) == (True, can_be_mended)


def test_the_trainers_rank_groups_of_experts_otherwise():
    keys = {"num_experts_per_tok": 4}
    [found] = differences(job("deepseek_v3", "pynative", **keys), job("deepseek_v3", **keys))
    assert "rank a group 2), not" in str(found)
    assert not differences(job("deepseek_v3", "pynative"), job("deepseek_v3"))


def test_one_value_in_other_words_is_no_difference():
    ours = job("qwen3", hidden_act="fusedswiglu", rms_norm_eps="1e-6", nope_layer_interval="None")
    assert not differences(ours, job("qwen3"))
    assert not differences(
        job("llama", extend_method="NTK", scaling_factor=2), job("llama", theta=2e4)
    )


def test_what_a_missing_config_json_would_give_is_unknown():
    keys = {"model_type": "qwen3", "rms_norm_eps": 0.1}
    model = Model.of_job(keys, lacks_folder=True)
    assert [one.key for one in differences(model, job("qwen3", rope_theta=5))] == ["rms_norm_eps"]
    assert model.completed_by(job("qwen3", rope_theta=5)).forward["rope_theta"] == 5
