"""--vocab on models of no known family."""

from tests import naive
from tests.naive import counting
from tests.support import cli, fails


def merge(tmp_path, head):
    tensors = {"tok_embeddings.weight": counting(6, 2), "layers.0.w.weight": counting(6, 2)}
    source = naive.save(tmp_path / "in.safetensors", tensors | {head: counting(6, 2)})
    return "merge", "--weights", source, "-o", tmp_path / "out.safetensors", "--vocab"


def test_a_head_is_padded_with_the_embedding(tmp_path):
    cli(*merge(tmp_path, "output.weight"), 8)
    rows = {name: one.shape[0] for name, one in naive.load(tmp_path / "out.safetensors").items()}
    assert rows == {"tok_embeddings.weight": 8, "output.weight": 8, "layers.0.w.weight": 6}


def test_a_matrix_that_may_be_a_head_is_refused(tmp_path):
    fails(*merge(tmp_path, "classifier.weight"), 8, saying="whether classifier.weight")


def test_trained_rows_go_only_when_accepted(tmp_path):
    fails(*merge(tmp_path, "output.weight"), 4, saying="tokens 4 to 5")
    cli(*merge(tmp_path, "output.weight"), 4, "--accept", "LOS002")
