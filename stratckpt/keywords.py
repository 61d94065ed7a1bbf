"""How a message's flags are spelt in Python.

`--dry-run` is the keyword `dry_run`, and so on. The tables hold only what departs from that.
"""

import re

_SPELLINGS = {  # {} stands for the value, if the flag takes one.
    "allow-missing": "Reading(allow_missing=True)",
    "as": "form={}",
    "counter": "counters={}",
    "deep": "deep=True",
    "dry-run": "dry_run=True",
    "from": "sources={}",
    "force": "force=True",
    "global-batch-size": "counters={'global_batch_size': {}}",
    "keep-unlisted": "keep_unlisted=True",
    "link": "link=True",
    "model-option": "Reading(model_options={})",
    "no-optimizer": "Reading(optimizer=False)",
    "no-verify": "Reading(verify=False)",
    "opt-threshold": "Degrees(opt_threshold_kib={})",
    "pretty": "pretty=True",
    "remove-redundancy": "remove_redundancy=True",
    "stats": "statistics()",
    "steps": "list_steps()",
    "strict": "strict=True",
    "values": "diff_values()",
    "weights": "merge_weights()",
    "yes": "yes=True",
    "merge-lora": "Edits(merge_lora=True)",
    "whole": "Reading(whole=True)",
}
_FIELDS = {
    "Reading": "accept config fused fused-fixed names replicas step strategy",
    "Degrees": "cp dp ep interleave like mp offset opt-exclude opt-shard pp stage-layers",
    "Edits": """adapter average average-with coefficients dtype exclude include lora-alpha quantize
        rename vocab""",
}
_LISTS = ("accept", "exclude", "fused", "fused-fixed", "include", "opt-exclude", "rename")
_CHOICES = (
    "first|full|off|json|protobuf|ckpt|safetensors|unified|checkpoint2|huggingface|mindformers"
    "|bfloat16|float16|float32|graph|pynative|peft|fp8"
)
_FLAG = re.compile(
    rf"""
    `stratckpt[ ][^`]*`                                # A whole shell command stays as it is.
    | (?:(?<=`)(?P<function>[a-z]+)[ ])?               # As in `convert --shapes-from`.
      (?<![\w/.=-]) --(?P<flag>[a-z]+(?:-[a-z]+)*) (?![\w/-]|\.\w)  # Not within a path.
      (?:[ ](?P<value>
          \w+=[\w.]*\w | '[^' ]*' | \[[-\d,\[\] ]*\] | \d[\d_]*\b | [A-Z]+\d*\b | (?:{_CHOICES})\b
      ))?
    """,
    re.VERBOSE,
)


def as_keywords(message: str) -> str:
    """
    >>> as_keywords("--force replaces it; or pick a --step, such as --step 3_120")
    "force=True replaces it; or pick a Reading(step=…), such as Reading(step='3_120')"
    >>> as_keywords("give --mp 2, --as ckpt, --counter epoch_num=N or --fused-fixed 'GLOB'")
    "give Degrees(mp=2), form='ckpt', counters={'epoch_num': N} or Reading(fused_fixed=['GLOB'])"
    >>> as_keywords("a/--force and `stratckpt rules --format json` stay")
    'a/--force and `stratckpt rules --format json` stay'
    """
    return _FLAG.sub(_keyword, message)


def _keyword(found: re.Match[str]) -> str:
    flag, value = found["flag"], found["value"]
    if not flag:
        return found[0]
    spelling = _SPELLINGS.get(flag) or _usual_spelling(flag)
    if "{}" not in spelling:  # What follows a switch is not its value.
        text = f"{spelling} {value}" if value else spelling
    elif value:
        text = spelling.replace("{}", f"[{_literal(value)}]" if flag in _LISTS else _literal(value))
    else:
        text = spelling.replace("{}", "…")
    return f"{found['function']}({text})" if found["function"] else text


def _usual_spelling(flag: str) -> str:
    keyword = flag.replace("-", "_") + "={}"
    owner = next((name for name, flags in _FIELDS.items() if flag in flags.split()), None)
    return f"{owner}({keyword})" if owner else keyword


def _literal(value: str) -> str:
    """An option's value as Python source.

    Numbers, lists, quoted text and placeholders such as FILE are already as Python has them.
    """
    if pair := re.fullmatch(r"(\w+)=(.*)", value):
        key = pair[1] if pair[1].isupper() else repr(pair[1])
        return f"{{{key}: {pair[2].title() if pair[2] in ('true', 'false') else pair[2]}}}"
    return repr(value) if value[0].islower() or re.fullmatch(r"\d+_\d+|[A-Z]+\d+", value) else value
