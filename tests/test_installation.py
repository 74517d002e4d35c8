"""What is installed on which machine, and what `rlx doctor` says of a missing extra."""

import tomllib

import pytest
from commands import TESTS
from packaging.requirements import Requirement

from rlx.cli.commands import doctor


@pytest.mark.parametrize(
    ("system", "machine", "python", "expected"),
    [
        ("linux", "x86_64", "3.11", {"Box2D", "panda-gym"}),
        ("linux", "x86_64", "3.12", {"Box2D"}),
        ("linux", "aarch64", "3.11", set()),
        ("darwin", "arm64", "3.11", {"Box2D"}),
    ],
)
def test_simulators_are_asked_for_only_where_they_have_wheels(system, machine, python, expected):
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    platform = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    wanted = map(Requirement, project["optional-dependencies"]["dev"])
    names = {each.name for each in wanted if not each.marker or each.marker.evaluate(platform)}
    assert names & {"Box2D", "panda-gym"} == expected


def test_doctor_gives_vizdooms_remedy_once(tmp_path, monkeypatch, capsys):
    (tmp_path / "vizdoom.py").write_text("raise ModuleNotFoundError(name='vizdoom')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "CHECKS", {"ViZDoom": doctor.CHECKS["ViZDoom"]})
    assert doctor.main([str(tmp_path)]) == 0
    assert capsys.readouterr().out.count('pip install ".[doom]"') == 1
