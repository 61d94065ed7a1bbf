"""import_in_mindformers.py MODEL OUTPUT: what MindFormers does with a Hugging Face model at launch.

It runs in an interpreter that has MindSpore and MindFormers, and no accelerator.
"""

import json
import os
import sys
import tempfile
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

UNUSED = """cv2 datasets ftfy hyper_parallel jieba mindpet nltk pandas pyarrow rouge_chinese
    sentencepiece setproctitle tensorboardX tiktoken tokenizers transformers""".split()


class Absent(types.ModuleType):
    """Stands in for the packages that MindFormers imports and this conversion never calls."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})

    @classmethod
    def find_spec(cls, name, *_):
        return ModuleSpec(name, cls, is_package=True) if name.split(".")[0] in UNUSED else None

    @classmethod
    def create_module(cls, spec):
        return cls(spec.name)

    @staticmethod
    def exec_module(_):
        pass


def main(model, output):
    import mindspore
    from mindformers.core.context.build_context import build_mf_context
    from mindformers.generation import GenerationMixin
    from mindformers.models.qwen3 import Qwen3Config
    from mindformers.models.qwen3.modeling_qwen3_train import TrainingQwen3ForCausalLM
    from mindformers.models.qwen3_moe import Qwen3MoeConfig
    from mindformers.models.qwen3_moe.modeling_qwen3_moe_train import TrainingQwen3MoeForCausalLM
    from mindformers.utils.safetensors import convert_hf_safetensors_multiprocess

    GenerationMixin.__init__ = lambda _: None  # It would run a kernel.
    build_mf_context({"use_legacy": False, "run_mode": "train"})
    keys = json.loads((model / "config.json").read_text())
    config_type, network_type = {
        "qwen3": (Qwen3Config, TrainingQwen3ForCausalLM),
        "qwen3_moe": (Qwen3MoeConfig, TrainingQwen3MoeForCausalLM),
    }[keys.pop("model_type")]
    del keys["torch_dtype"]
    config = config_type(
        **keys, qkv_concat=True, moe_grouped_gemm=True, position_embedding_type="rope"
    )
    with mindspore.nn.utils.no_init_parameters():
        network = network_type(config)
    convert_hf_safetensors_multiprocess(str(model), str(output), network, config)


if __name__ == "__main__":
    paths = [Path(name).absolute() for name in sys.argv[1:]]
    sys.meta_path.append(Absent)
    with tempfile.TemporaryDirectory() as logs:
        os.chdir(logs)
        main(*paths)
