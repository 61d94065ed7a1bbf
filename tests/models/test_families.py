import json

import pytest

from stratckpt.models import Model
from stratckpt.models.families import FAMILIES, family_named
from tests.models.support import job
from tests.views.support import MINDFORMERS_KEYS


@pytest.mark.parametrize(("name", "keys"), json.loads(MINDFORMERS_KEYS.read_text()).items())
def test_every_key_of_mindformers_config_is_classified(name, keys):
    family = family_named(name)
    usual = family.job.usual({key: 0 for key in keys.split() if key not in family.job.ignored})
    assert not usual.keys() - family.known_keys


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_familys_own_names_show_its_tables(family):
    model = Model.of_job({"model_type": family.name}, family.trainers[0])
    assert Model.from_names(model.require_parameters()).family.has_weights_of(family)


def test_a_network_takes_no_notice_of_another_networks_keys():
    llama = job("llama", kv_channels=2, rope_theta=5.0, num_hidden_layers=1)
    assert (llama.sizes.head, llama.forward["rope_theta"], llama.layers) == (128, 10000, 32)
    assert job("qwen3", theta=5.0).forward["rope_theta"] == 10000
    assert "output_layer.weight" in job("deepseek_v3", tie_word_embeddings=True).parameters()


def test_only_a_jobs_own_keys_can_be_unknown():
    model = Model.of_job({"ours": 1}, inherited={"model_type": "qwen3", "theirs": 1})
    assert model.unknown_keys == ("ours",)


def test_only_the_graph_trainer_saves_muons_statistics():
    name = "decoder.layers.0.self_attention.core_attention.max_logits_val"
    assert job("qwen3", track_max_attention_logit=True).parameters()[name].shape == (32,)
    assert name not in job("qwen3", "pynative", track_max_attention_logit=True).parameters()
