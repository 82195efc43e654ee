from types import SimpleNamespace

import pytest

from ddl_torch.cli.main import main


@pytest.fixture
def ddl(capsys, tmp_path, monkeypatch):
    """Return a function that runs `ddl` in an empty directory, capturing status and output."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run_command(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run_command
