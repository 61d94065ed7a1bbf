import pytest

from tests.support import cli
from tests.workflows.resume.trainer import Launch


@pytest.fixture(scope="session")
def fixed_models(tmp_path_factory):
    return tmp_path_factory.mktemp("fixed_models")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def restart(fixed_models):
    """The restart script: `resume`, and then a launch of what it printed."""

    def run(devices, *options):
        [job] = cli("resume", "job.yaml", "--devices", devices, *options).out.splitlines()
        return Launch(job, devices, fixed_models)

    return run
