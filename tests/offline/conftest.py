import pytest
import torch
from click.testing import CliRunner

from attnrewrite.cli import main
from tests.offline.models import Model, export


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A model, and the file that holds it."""
    model, path = Model(), tmp_path_factory.mktemp("saved") / "model.pt2"
    torch.export.save(export(model), path, extra_files={"notes.txt": "kept"})
    return model, path


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command line in a new folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def refused(run):
    def refused(*arguments, because):
        (line,) = run(*arguments, status=2).output.splitlines()
        assert because in line and ";" in line, line

    return refused
