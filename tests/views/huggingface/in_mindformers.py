"""A script for an interpreter that has MindSpore and MindFormers.

python in_mindformers.py logits FOLDER...   runs each FOLDER/job.yaml's network on one CPU
python in_mindformers.py keys FILE          lists the keys of MindFormers' config classes, as JSON

`logits` loads FOLDER/weights.safetensors, or writes it with random values. It leaves logits.npy,
or refused.txt for a job that MindFormers cannot run. The networks are the graph trainer's, run
eagerly. Only the kernels that a CPU lacks, and the exchange of tokens, are replaced.
"""

import dataclasses
import importlib.abc
import importlib.machinery
import inspect
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np

TOKENS = np.arange(48, dtype=np.int32)[None] * 7 % 29 + 3


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that MindFormers imports, and that no network uses."""

    PACKAGES = """hyper_parallel transformers datasets tokenizers sentencepiece tiktoken ftfy jieba
        rouge_chinese mindpet cv2 pyarrow tensorboardX setproctitle nltk pandas""".split()

    def find_spec(self, name, path, target=None):
        is_absent = name.split(".")[0] in self.PACKAGES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {"__init__": lambda *_, **__: None})

        module.__getattr__ = anything


def replace_everywhere(name, value):
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("mindformers") and name in vars(module):
            setattr(module, name, value)


def replace_kernels():
    import mindspore as ms
    from mindformers.parallel_core.training_graph import activation
    from mindformers.parallel_core.training_graph.base_models.common.embeddings import (
        rotary_pos_embedding,
    )
    from mindformers.parallel_core.training_graph.transformer import (
        attention,
        flash_attention,
        mlp,
        norm,
    )
    from mindformers.parallel_core.training_graph.transformer.moe import ffn, router

    def kernel(function):
        """A class whose instances are `function`, on numpy arrays."""

        class Kernel:
            def __init__(self, *settings, **named):
                self.settings = named

            def __call__(self, *inputs, **named):
                arrays = [x.asnumpy() if isinstance(x, ms.Tensor) else x for x in inputs]
                result = function(*arrays, **named, **self.settings)
                if isinstance(result, tuple):
                    return tuple(None if x is None else ms.Tensor(x) for x in result)
                return ms.Tensor(result)

            def shard(self, *_, **__):
                return self

            recompute = add_prim_attr = shard

        return Kernel

    def attend(q, k, v, _alibi, _drop, _pad, mask, _prefix, *, scale_value, pre_tokens, **_):
        k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1).astype(np.float32) for x in (k, v))
        behind = np.subtract.outer(*[np.arange(q.shape[2])] * 2)
        hidden = mask[..., : len(behind), : len(behind)].astype(bool) | (behind > pre_tokens)
        scores = np.where(hidden, -np.inf, q.astype(np.float32) @ k.swapaxes(2, 3) * scale_value)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return None, None, None, (weights / weights.sum(-1, keepdims=True) @ v).astype(q.dtype)

    def matmul(a, b, transpose_b=False):
        return a @ (b.swapaxes(-1, -2) if transpose_b else b)

    def topk(x, count):
        order = np.argsort(-x, kind="stable")[..., :count]
        return np.take_along_axis(x, order, -1), order

    def swiglu(x, dim=-1):
        gate, up = np.split(x, 2, dim)
        return gate / (1 + np.exp(-gate)) * up

    def grouped_matmul(**_):
        def call(tokens, weights, *others):
            parts = np.split(tokens[0].asnumpy(), others[-1][:-1])
            products = [part @ w for part, w in zip(parts, weights[0].asnumpy(), strict=True)]
            return [ms.Tensor(np.concatenate(products))]

        return call

    class OneRank:
        """Sorts tokens by expert, and sums each token's results by its scores."""

        def __init__(self, config):
            self.experts = config.num_moe_experts

        def token_permutation(self, tokens, scores, chosen, _):
            chosen = chosen.asnumpy().reshape(-1)
            order = np.argsort(chosen, kind="stable")
            ends = np.cumsum(np.bincount(chosen, minlength=self.experts))
            rows = tokens.asnumpy()[0, order // scores.shape[-1]]
            return ms.Tensor(rows), ends, (order, scores.asnumpy())

        def token_unpermutation(self, results, context):
            order, scores = context
            rows = results.asnumpy()[np.argsort(order)].reshape(*scores.shape, -1)
            return ms.Tensor((rows * scores[..., None]).sum(2))

    def morph(function, *_):
        return mock.Mock(add_prim_attr=lambda *_: mock.Mock(side_effect=function))

    def unpacked_as_compiled(construct):
        """A compiled graph may unpack three results into two names, and shared experts do."""
        return lambda self, *inputs, **named: construct(self, *inputs, **named)[
            : 2 if "Shared" in type(self).__name__ else 3
        ]

    for cell in mlp.MLP, mlp.MLPInterleaved:
        cell.construct = unpacked_as_compiled(cell.construct)
    norm.FusedRMSNorm = norm.RMSNorm
    flash_attention.FlashAttentionScore = kernel(attend)
    # It rounds to float16 for the kernel, which would flip a router's near ties.
    attention.mstype = mock.Mock(wraps=ms, uint8=ms.uint8, float16=ms.float32)
    rotary_pos_embedding.Outer = kernel(np.outer)
    activation.Swiglu_op = ffn.Swiglu = kernel(swiglu)
    ffn.GroupedMatmul, ffn.MoEAlltoAllTokenDispatcher = grouped_matmul, OneRank
    ms.mint.nn.functional.embedding = lambda ids, table: ms.ops.gather(table, ids, 0)
    router.TopkExt = kernel(topk)
    router.TopKRouter._expert_load_balancing = lambda *_: 0.0
    router.TopKRouter._update_expert_load = lambda *_: None
    ms.ops.operations.BatchMatMul = kernel(matmul)
    ms.ops.operations.Morph = morph
    replace_everywhere("Morph", morph)


def network_of(job):
    from mindformers import MindFormerConfig
    from mindformers.models import build_network

    config = MindFormerConfig(str(job))
    replace_everywhere("is_legacy_model", lambda: config.get("use_legacy", True))
    replace_everywhere("get_context", {"mode": 0}.get)  # So that it builds the graph's network.
    if config.pretrained_model_dir:
        config.model.pretrained_model_dir = config.pretrained_model_dir
    return build_network(config.model).set_train(False)


def random_values(name, shape, random):
    if name.endswith(("fi_accu", "expert_load")):
        return np.zeros(shape)
    if name.endswith("expert_bias"):  # The graph trainer's groups go wrong on negative scores.
        return random.uniform(0, 0.3, shape)
    if "norm" in name:
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, 0.1 if len(shape) == 1 else 1.5 / shape[-1] ** 0.5, shape)


def run(folder):
    import mindspore as ms
    from safetensors.numpy import load_file, save_file

    network, path = network_of(folder / "job.yaml"), folder / "weights.safetensors"
    parameters = {p.name: p for p in network.get_parameters()}
    if not path.exists():
        random = np.random.default_rng(0)
        values = {n: random_values(n, p.shape, random) for n, p in parameters.items()}
        save_file({name: one.astype(np.float32) for name, one in values.items()}, path)
    values = load_file(path)
    for name, parameter in parameters.items():
        if not name.endswith(("fi_accu", "expert_load")):
            parameter.set_data(ms.Tensor(values.pop(name), parameter.dtype))
    assert all(name.endswith(("fi_accu", "expert_load")) for name in values), list(values)
    logits = network(ms.Tensor(TOKENS))
    logits = logits[0] if isinstance(logits, tuple) else logits
    np.save(folder / "logits.npy", logits.asnumpy().reshape(TOKENS.size, -1))


def logits(*folders):
    import mindspore as ms

    ms.set_device("CPU")
    ms.set_context(mode=ms.PYNATIVE_MODE, pynative_synchronize=True)
    import mindformers  # noqa: F401

    replace_kernels()
    for folder in map(Path, folders):
        try:
            run(folder)
        except Exception:
            (folder / "refused.txt").write_text(traceback.format_exc())


def keys(path):
    from mindformers.models.llama import LlamaConfig
    from mindformers.parallel_core import transformer_config as configs
    from mindformers.tools.register import MindFormerModuleType, MindFormerRegister

    def arguments(config):
        return sorted(set(inspect.signature(config.__init__).parameters) - {"self", "kwargs"})

    fields = [field.name for field in dataclasses.fields(configs.MLATransformerConfig)]
    found = {"llama": arguments(LlamaConfig)}
    replace_everywhere("is_legacy_model", lambda: False)
    for name in "qwen3 qwen3_moe deepseek_v3 deepseek_v4 telechat3 telechat3_moe".split():
        config = MindFormerRegister.get_cls(MindFormerModuleType.CONFIG, name)
        found[name] = sorted({*fields, *arguments(config), *config().to_dict()})
    Path(path).write_text(json.dumps({k: " ".join(v) for k, v in found.items()}, indent=1) + "\n")


if __name__ == "__main__":
    os.environ.setdefault("GLOG_v", "3")
    sys.meta_path.append(Absent())
    {"logits": logits, "keys": keys}[sys.argv[1]](*sys.argv[2:])
