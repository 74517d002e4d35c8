"""Batched simulators whose arrays are on a GPU."""

import importlib.util

import pytest
from commands import REAL_GPU, all_rows, assert_same_run, record

pytestmark = pytest.mark.long

PPO = "algo=ppo", "algo.n_steps=8", "algo.batch_size=16", "n_envs=6", "hardware=gpu"


def test_a_torch_simulator_keeps_its_draws_apart_from_the_agents(train, start, run, tmp_path, gpu):
    keys = "env=simulators:TorchDrift-v0", "env.kwargs.device=cuda", *PPO
    train(*keys, "total_timesteps=192", into=tmp_path / "reference", **gpu).wait()
    train(*keys, "total_timesteps=96", **gpu).wait()
    assert "not exact" not in start("resume", run, "total_timesteps=192", **gpu).wait().stderr
    assert_same_run(run, tmp_path / "reference")


@pytest.mark.skipif(not (REAL_GPU and importlib.util.find_spec("jax")), reason="needs JAX on a GPU")
def test_a_jax_simulator_plays_the_episodes_of_numpys(train, run, tmp_path):
    keys = *PPO, "env.kwargs.mode=NextStep", "total_timesteps=192", "eval.episodes=3"
    train("env=simulators:Walks-v0", *keys, into=tmp_path / "reference").wait()
    train("env=simulators:InLibrary-v0", "env.kwargs.library=jax", *keys).wait()
    assert all_rows(run) == all_rows(tmp_path / "reference")
    assert record(run)["evaluation"] == pytest.approx(record(tmp_path / "reference")["evaluation"])
