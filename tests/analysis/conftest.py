from dataclasses import dataclass

import pytest

from rlx.cli.main import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def rlx(capsys, tmp_path, monkeypatch):
    """Run a command in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments) -> Outcome:
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
