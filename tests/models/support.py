from stratckpt.models import Model
from stratckpt.models.config_json import model_of

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
RELEASED_YARN = {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}
_V4 = {"compress_ratios": [4, 0], "num_hidden_layers": 1}


def job(family, trainer="graph", **keys):
    """The model of a job. Llama's is the legacy network."""
    name = {"type": "LlamaConfig"} if family == "llama" else {"model_type": family}
    is_v4 = family == "deepseek_v4"
    return Model.of_job(name | (_V4 if is_v4 else {}) | keys, "pynative" if is_v4 else trainer)


def config(family, **keys):
    """The model of a config.json."""
    return model_of({"model_type": family, **(_V4 if family == "deepseek_v4" else {}), **keys}, "")
