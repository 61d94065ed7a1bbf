"""Rules on cutting the sequence: by sequence parallelism, and by context parallelism."""

from collections.abc import Iterator
from math import gcd

from stratckpt.jobs.rules.registry import Launch, Unmet, rule

_METHODS = {
    "graph": ("colossalai_cp", "ulysses_cp", "hybrid_cp"),
    "pynative": ("colossal", "ulysses", "hybrid"),
}
"""Each trainer's names for exchanging keys and values, for exchanging heads, and for both."""
_MASK_SWITCHES = ("use_attn_mask_compression", "use_eod_attn_mask_compression")


@rule("JOB012")
def no_sequence_parallelism(launch: Launch) -> Iterator[Unmet]:
    """mp is above 1 without sequence parallelism, where MindFormers demands it.

    The graph trainer demands it for models with experts, and the pynative trainer for all. For a
    legacy model it is a warning, as earlier releases did not.
    """
    key, mp = launch.key("sequence_parallel"), launch.degrees.mp
    is_needed = mp > 1 and (not launch.is_graph or (launch.counts.experts or 1) > 1)
    if is_needed and not launch.config.switch(key):
        yield Unmet(key, f"mp {mp} needs it to be True", "", {key: True}, launch.is_current)


@rule("JOB015", "mcore")
def needless_sequence_parallelism(launch: Launch) -> Iterator[Unmet]:
    """`use_seq_parallel` is on, but mp is 1.

    The model-parallel ranks share out the sequence, so MCore refuses it without them.
    """
    key = launch.key("sequence_parallel")
    if launch.is_parallel and launch.degrees.mp == 1 and launch.config.switch(key):
        yield Unmet(key, "sequence parallelism needs an mp above 1", changes={key: False})


@rule("JOB023")
def unfit_for_context_parallelism(launch: Launch) -> Iterator[Unmet]:
    """The model or the method cannot take this cp.

    It needs flash attention, and in the pynative trainer a compressed mask. Under Ulysses each rank
    computes whole heads, and the hybrid method's `ulysses_degree_in_cp` divides cp.
    """
    cp, methods = launch.degrees.cp, _METHODS[launch.job.trainer]
    method = launch.config.get(key := launch.key("cp_method"), methods[0])
    method = method if launch.is_graph else str(method).lower()
    if method not in methods:
        if launch.is_graph or cp > 1:
            message = f"expected one of {', '.join(methods)}"
            yield Unmet(key, message, is_fatal=launch.is_current)
        return
    if cp > 1:
        yield from _flash_attention(launch)
    if launch.is_graph:
        yield from _graph_method(launch, method)
    elif cp > 1:
        yield from _pynative_method(launch, method)
        yield from _pynative_mask(launch)


def _flash_attention(launch: Launch) -> Iterator[Unmet]:
    """Require `use_flash_attention`, which cp needs.

    The graph trainer looks for it in the YAML itself, even where it is the model's default.
    """
    key, stated = launch.model_key("use_flash_attention"), launch.option("use_flash_attention")
    is_on = launch.is_current if stated is None else stated
    if not is_on or (launch.is_graph and not launch.config.get(key)):
        message = f"cp {launch.degrees.cp} needs it to be stated as True"
        # Other legacy networks, on earlier releases, have defaults of their own.
        is_fatal = launch.is_current or launch.model is not None or stated is not None
        yield Unmet(key, message, "", {key: True} if is_on else {}, is_fatal)


def _graph_method(launch: Launch, method: str) -> Iterator[Unmet]:
    key, cp, mp = launch.key("ulysses"), launch.degrees.cp, launch.degrees.mp
    degree, heads = launch.config.count(key), launch.counts.heads or 0
    if cp > 1 and method == "ulysses_cp" and 0 < heads < cp * mp:
        yield _too_few_heads(launch, cp)
    elif cp > 1 and cp % degree and (launch.kind == "mcore" or method == "hybrid_cp"):
        yield Unmet(key, f"{degree} does not divide cp {cp}", changes={key: gcd(degree, cp)})
    elif launch.kind == "mcore" and heads % mp == 0 and heads % (degree * mp):
        yield _too_few_heads(launch, degree)


def _pynative_method(launch: Launch, method: str) -> Iterator[Unmet]:
    config, key, cp = launch.config, launch.key("ulysses"), launch.degrees.cp
    degree = 1 if method == "colossal" else config.count(key, cp)
    if method == "ulysses" and degree != cp:
        yield Unmet(key, f"under Ulysses it equals cp {cp}", changes={key: cp})
    elif method == "hybrid" and (cp % degree or degree in (1, cp)):
        shared = gcd(degree, cp)
        plain = {1: "colossal", cp: "ulysses"}.get(shared, method)
        changes = {launch.key("cp_method"): plain, key: shared}
        yield Unmet(key, f"the hybrid method needs a proper divisor of cp {cp}", changes=changes)
    elif degree > 1 and (launch.counts.heads or 0) % (degree * launch.degrees.mp):
        yield _too_few_heads(launch, degree)
    switch = "parallelism.context_parallel_async"
    if method == "colossal" and not _is_sparse(launch) and config.get(switch):
        yield Unmet(switch, "only ulysses and hybrid take it", changes={switch: False})


def _pynative_mask(launch: Launch) -> Iterator[Unmet]:
    loader = launch.key("data_loader")
    data = (f"{loader}{inner}.create_compressed_eod_mask" for inner in ("", ".config"))
    is_compressed = any(map(launch.option, _MASK_SWITCHES)) or any(map(launch.config.get, data))
    if not is_compressed and not _is_sparse(launch):
        key = launch.model_key(_MASK_SWITCHES[0])
        makes_mask = launch.config.get(f"{loader}.config.create_attention_mask")
        message = f"cp {launch.degrees.cp} needs a compressed attention mask"
        if makes_mask:  # The data's own mask may keep documents apart, which a causal one does not.
            yield Unmet(key, message, "set the data's create_compressed_eod_mask to True")
        else:
            yield Unmet(key, message, changes={key: True})


def _is_sparse(launch: Launch) -> bool:
    """Whether the model has DeepSeek's sparse attention, whose kernels handle cp themselves."""
    is_v4 = launch.option("model_type") == "deepseek_v4"
    return is_v4 or bool(launch.option("experimental_attention_variant"))


def _too_few_heads(launch: Launch, degree: int) -> Unmet:
    mp, heads = launch.degrees.mp, launch.counts.heads
    message = f"Ulysses' {degree} ranks × mp {mp} cannot share out {heads} attention heads"
    return Unmet(launch.key("cp_method"), message, f"set it to {_METHODS[launch.job.trainer][0]}")


@rule("JOB028", "mcore", "pynative")
def uneven_sequence(launch: Launch) -> Iterator[Unmet]:
    """`seq_length` cannot be shared out among the ranks that cut it.

    Those are cp ranks, or cp × mp under sequence parallelism.
    """
    degrees, length = launch.degrees, launch.option("seq_length")
    is_cut_by_mp = launch.config.switch(launch.key("sequence_parallel"))
    ranks = degrees.cp * (degrees.mp if is_cut_by_mp else 1)
    if type(length) is int and length % ranks:
        message = f"{length} tokens do not divide among {ranks} ranks"
        yield Unmet(launch.model_key("seq_length"), message)
