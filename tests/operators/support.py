"""What the inference tests share."""

import json

from stratckpt.operators.cases.operator import read_operator_case
from tests.support import DATA, cli

DUMPS = DATA / "cases" / "ir"
RECORDED = json.loads((DATA / "cases" / "operators.json").read_text())


def ask(command, case, *flags, code=0):
    """Run `stratckpt infer COMMAND` on a case given on standard input."""
    return cli("infer", command, "-", *flags, stdin=json.dumps(case), code=code)


def call_of(case):
    return read_operator_case(case, "the case").call


def restricted(found, expected):
    """`found` with only the keys that `expected` has, at every depth."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: restricted(found[key], expected[key]) for key in expected if key in found}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(restricted, found, expected))
    return found
