"""What a strategy alone tells, without the shapes and attributes that files omit."""

from dataclasses import replace

import pytest

from stratckpt.operators import CaseError, Refused, possible_input_layouts
from stratckpt.operators.infer import infer
from tests.operators.random_cases import Cases
from tests.operators.support import call_of


@pytest.mark.parametrize(
    "family",
    [
        *("matmul", "arithmetic", "unary", "softmax", "bias", "batch_norm", "layer_norm"),
        *("rms_norm", "reduce", "transpose", "gather", "convolution"),
    ],
)
def test_every_real_outcome_is_among_the_possible_ones(family):
    checked = 0
    for cases in (Cases(1, 8), Cases(1, 24)) * 40:
        case = cases.draw(family)
        try:
            inputs = infer(call_of(case)).inputs
        except (Refused, CaseError):
            continue
        possible = possible_input_layouts(case["op"], case["strategy"], case["devices"])
        actual = [replace(x.layout, row_blocks=()).squeezed() for x in inputs]
        assert actual in [[x.squeezed() for x in layouts] for layouts in possible], case
        checked += 1
    assert checked >= 20


def test_a_strategy_is_refused_only_if_no_attributes_would_mend_it():
    assert possible_input_layouts("MatMul", [[2, 1], [4, 1]], 8)
    with pytest.raises(Refused, match="contraction-cuts"):
        possible_input_layouts("MatMul", [[2, 2], [4, 1]], 8)


@pytest.mark.parametrize(("op", "strategy"), [("Unheard", [[2]]), ("Reshape", [[2]]), ("Add", [])])
def test_nothing_is_known(op, strategy):
    assert possible_input_layouts(op, strategy, 8) is None
