"""A model's lengths, from the keys of a job's YAML or of config.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stratckpt.errors import StratckptError

Length = Callable[["Sizes"], int]

_LIMITS = {"num_hidden_layers": 4096, "num_nextn_predict_layers": 64, "num_experts": 1 << 14}
_ALIASES = {
    "num_hidden_layers": "num_layers n_layer",
    "num_attention_heads": "num_heads n_head",
    "num_key_value_heads": "n_kv_heads num_query_groups",
    "head_dim": "kv_channels",
    "intermediate_size": "ffn_hidden_size",
    "num_experts": "n_routed_experts num_local_experts expert_num num_moe_experts",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "n_shared_experts": "shared_expert_num",
    "num_nextn_predict_layers": "mtp_depth mtp_num_layers num_mtp_layers",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "qkv_has_bias": "add_qkv_bias attention_bias",
    "qk_layernorm": "use_qk_norm",
    "params_dtype": "param_init_type",
    "rms_norm_eps": "layernorm_epsilon",
    "rope_theta": "theta rotary_base",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
    "num_experts_per_tok": "moe_router_topk",
    "n_group": "moe_router_num_groups",
    "topk_group": "moe_router_group_topk",
}
_USUAL_KEYS = {alias: key for key, aliases in _ALIASES.items() for alias in aliases.split()}


class UnknownSizeError(StratckptError):
    """A length that no key gives."""


def usual_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """`keys`, with one spelling for each. Of two spellings the later wins."""
    return {_USUAL_KEYS.get(key, key): value for key, value in keys.items()}


@dataclass(frozen=True)
class Sizes:
    """Lengths by name. Each raises `UnknownSizeError` if the keys do not give it."""

    keys: Mapping[str, Any]
    own: Mapping[str, Length] = field(default_factory=dict)
    """The lengths that only one family has."""

    def __getitem__(self, name: str) -> int:
        if name.isdecimal():
            return int(name)
        value: int = self.own[name](self) if name in self.own else getattr(self, name)
        return value

    def of(self, key: str, default: int | None = None) -> int:
        value = default if self.keys.get(key) is None else self.keys[key]
        if value is None:
            raise UnknownSizeError(f"the model's {key} is not given")
        limit = _LIMITS.get(key, 1 << 31)
        if type(value) is not int or not 0 <= value <= limit:
            wanted = f"0 to {limit:,}" + (", without quotes" if isinstance(value, str) else "")
            raise StratckptError(f"the model's {key} is {value!r:.40}; expected {wanted}")
        return value

    @property
    def layers(self) -> int:
        return self.of("num_hidden_layers")

    @property
    def mtp_layers(self) -> int:
        return self.of("num_nextn_predict_layers", 0)

    @property
    def hidden(self) -> int:
        return self.of("hidden_size")

    @property
    def twice_hidden(self) -> int:
        return 2 * self.hidden

    @property
    def vocabulary(self) -> int:
        return self.of("vocab_size")

    @property
    def heads(self) -> int:
        return self.of("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.of("num_key_value_heads", 0) or self.heads

    @property
    def head(self) -> int:
        return self.of("head_dim", 0) or self.hidden // max(self.heads, 1)

    @property
    def q(self) -> int:
        return self.heads * self.head

    @property
    def kv(self) -> int:
        return self.kv_heads * self.head

    @property
    def ffn(self) -> int:
        """The width of a dense MLP. Legacy Llama may give a rule instead of a length."""
        if self.keys.get("intermediate_size") is not None or "multiple_of" not in self.keys:
            return self.of("intermediate_size")
        factor, unit = self.keys.get("ffn_dim_multiplier"), max(self.of("multiple_of"), 1)
        wide = 4 * self.hidden
        wide = int((factor + 0.01) * wide) if isinstance(factor, int | float) else wide
        return -(-(2 * wide // 3) // unit) * unit

    @property
    def experts(self) -> int:
        return self.of("num_experts")

    @property
    def expert_ffn(self) -> int:
        return self.of("moe_intermediate_size")

    @property
    def shared_ffn(self) -> int:
        given = self.of("moe_shared_expert_intermediate_size", 0)
        return given or self.of("n_shared_experts") * self.expert_ffn

    @property
    def q_latent(self) -> int:
        return self.of("q_lora_rank")
