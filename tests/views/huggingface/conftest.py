import pytest

from tests import naive
from tests.support import cli
from tests.views.support import NAMES


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def imported(tmp_path):
    def merge(model, *options):
        path = tmp_path / "imported.safetensors"
        outcome = cli("merge", "--weights", model, *(options or NAMES), "-o", path, "--force")
        return naive.load(path), outcome.said

    return merge
