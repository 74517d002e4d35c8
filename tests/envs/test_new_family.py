"""A new family of environments takes one module and one entry in FAMILIES."""

import pytest
from commands import QUICK, all_rows, assert_same_run, record
from points_family import LENGTH

import rlx
from rlx.config.environments import FAMILIES, EnvConfig, Family
from rlx.envs.families import make_renderer
from rlx.errors import InputError


@pytest.fixture(autouse=True)
def points(monkeypatch):
    monkeypatch.setitem(FAMILIES, "points", Family(EnvConfig, "points_family"))


def train(folder, *words):
    # A worker process would not have this process's entry.
    keys = "env=points", "algo=a2c", "n_envs=4", "hardware.vec=inline", f"hydra.run.dir={folder}"
    return rlx.train(*QUICK, *keys, *words)


@pytest.mark.long
def test_a_batched_simulator_is_trained_on_evaluated_and_resumed_exactly(run, tmp_path):
    train(tmp_path / "whole", "total_timesteps=200", "eval.episodes=3")
    train(run, "total_timesteps=80", "eval.episodes=3")
    rlx.resume(run, "total_timesteps=200")

    assert_same_run(run, tmp_path / "whole")
    assert all_rows(run, ("l",)) == [(LENGTH,)] * 4 * (50 // LENGTH)
    assert record(run)["evaluation"] == record(tmp_path / "whole")["evaluation"] < 0


def test_a_family_without_a_renderer_has_no_video():
    with pytest.raises(InputError, match="points environments cannot render"):
        make_renderer(EnvConfig(family="points"))
