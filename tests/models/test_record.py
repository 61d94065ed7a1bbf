import datetime
import json

import pytest

from stratckpt.models import Model
from stratckpt.models.comparing import differences
from stratckpt.models.record import recalled, remembered
from tests.models.support import RELEASED_YARN, config, job

OF_VERSION_2 = {"model_type": "deepseek_v3", "rope_theta": 5.0, "rms_norm_eps": 1e-6, "n_group": 2}
OF_VERSION_2 |= {"topk_group": 1, "num_experts_per_tok": 2, "num_experts": 4, "qk_layernorm": True}


@pytest.mark.parametrize(
    "model",
    [
        job("deepseek_v3", rope_scaling=RELEASED_YARN, mla_qkv_concat=False, odd=1),
        job("llama", bos_token_id=datetime.date(2024, 1, 1), n_kv_heads=2, multiple_of=64),
        config("deepseek_v4"),
        Model.of_job({"model_type": "qwen3"}, lacks_folder=True),
    ],
)
def test_a_model_comes_back_from_json(model):
    def shapes(one):
        return {name: parameter.shape for name, parameter in (one.parameters() or {}).items()}

    found = recalled(json.loads(json.dumps(remembered(model))), model.trainer)
    assert (found.forward, found.unknown_keys) == (model.forward, model.unknown_keys)
    assert shapes(found) == shapes(model)


def test_version_2_of_a_job_does_not_show_the_attention_scale():
    model = recalled(OF_VERSION_2)
    assert (model.forward["rope_theta"], model.forward["rope_scaling"], model.experts) == (
        5,
        None,
        4,
    )
    for factor in 1, 40:
        assert not differences(
            job("deepseek_v3", **OF_VERSION_2, rotary_scaling_factor=factor), model
        )


def test_version_2_of_an_import_is_its_config_json():
    model = recalled(OF_VERSION_2 | {"attn_proj_has_bias": False})
    assert model.forward == config("deepseek_v3", **OF_VERSION_2).forward


def test_version_2_does_not_show_the_factor_of_scaled_positions():
    model = recalled({"model_type": "llama", "rope_theta": 1e4, "extend_method": "NTK"})
    assert model.unknown_keys and not model.forward.keys() & {"rope_theta", "rope_scaling"}


def test_version_2_of_a_job_that_inherited_yarn_shows_it_all():
    keys = OF_VERSION_2 | {"rope_scaling": RELEASED_YARN}
    [found] = differences(job("deepseek_v3", **keys | {"rope_theta": 6}), recalled(keys))
    assert found.key == "rope_theta" and recalled(keys).forward["rope_scaling"]["factor"] == 40
