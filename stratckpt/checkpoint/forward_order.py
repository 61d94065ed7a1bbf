"""Putting tensors in the order in which a transformer's forward pass uses them.

It goes by the words in their names, so it serves MindFormers' models and Hugging Face's alike, and
leaves the names of any other network in their natural order within each layer.
"""

import re
from collections.abc import Iterable, Mapping

from stratckpt.core.names import natural_order, split_layer

_PARTS = {
    r"(^|\.)mtp\.": 3,
    r"layers?\.[0-9]|blocks?\.[0-9]|(^|\.)h\.[0-9]": 1,
    r"embed|(^|\.)w[tp]e\.": 0,
    r"head|output_layer": 4,
}
"""The first pattern that a name has gives its part of the model."""
_AFTER_LAYERS = 2
_IN_LAYER = (
    r"[eh]norm",
    r"eh_proj",
    r"input_layernorm|(?<!post_)attention_norm|attn_norm|ln_?1",
    r"q_down|kv_down|_a_proj|linear_qkv|query_key_value|\bw_?qkv|\bw[qkv]\b|\b[qkv]_proj",
    r"\b(q|k|kv)(_a)?_(layer)?norm",
    r"q_up|kv_up|_b_proj|linear_qb|linear_kvb",
    r"core_attention",
    r"linear_proj|\bo_proj|\bwo\b|attention\.dense\b",
    r"pre_mlp|post_attention|ffn_norm|ln_?2",
    r"router|\.gate\.|expert_bias",
    r"fc1|weight1|\b[wb][13]\b|gate_proj|up_proj|w_gate|h_to_4h",
    r"fc2|weight2|\b[wb]2\b|down_proj|4h_to_h",
)


def in_forward_order(names: Iterable[str], owners: Mapping[str, str]) -> list[str]:
    """Sort tensors' names. Optimizer state follows its parameter, which `owners` gives.

    >>> in_forward_order(["head.weight", "layers.10.wq", "layers.2.w1", "layers.2.wq", "embed"], {})
    ['embed', 'layers.2.wq', 'layers.2.w1', 'layers.10.wq', 'head.weight']
    """

    def key(name: str) -> tuple[object, ...]:
        parameter = owners.get(name, name)
        part = next((n for words, n in _PARTS.items() if re.search(words, parameter)), None)
        _, layer, rest = split_layer(parameter) or ("", 0, parameter)
        uses = (n for n, words in enumerate(_IN_LAYER) if re.search(words, rest))
        place = _AFTER_LAYERS if part is None else part, layer, next(uses, len(_IN_LAYER))
        return *place, natural_order(parameter), name in owners, name

    return sorted(names, key=key)
