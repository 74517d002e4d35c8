"""Whole runs on batched simulators: their logs, their resumes, and the commands that read them."""

import importlib.util
import json
import re

import numpy as np
import pytest
from commands import all_rows, assert_same_run, callback, record, rows
from simulators import LIMIT, POISON, Walk
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results

import rlx

PPO = "algo=ppo", "algo.n_steps=8", "algo.batch_size=16", "algo.n_epochs=1", "n_envs=6"
SAC = "algo=sac", "algo.batch_size=8", "algo.policy_kwargs.net_arch=[8]", "n_envs=6"
NORMALIZED = "normalize.obs=true", "normalize.reward=true"
needs_envpool = pytest.mark.skipif(not importlib.util.find_spec("envpool"), reason="needs EnvPool")


def simulator(name, **kwargs):
    return [f"env=simulators:{name}-v0", *(f"env.kwargs.{key}={x}" for key, x in kwargs.items())]


def inexact_reasons(command):
    return re.findall("not exact: (.*)", command.stderr)


def assert_counts_only_real_steps(run, copies):
    episodes = all_rows(run)
    finished = sum(length for _, length, _ in episodes)
    assert finished <= record(run)["timesteps"] <= finished + copies * (LIMIT - 1)
    assert max(score for score, _, _ in episodes) < POISON / 1e3


def test_one_monitor_file_has_a_column_for_the_copy(train, start, run):
    train(*simulator("Walks"), *PPO, "total_timesteps=2000").wait()
    assert list(rows(run)) == ["0.0.monitor.csv"]
    results = load_results(run / "monitor")
    assert set(results["copy"]) == set(range(6)) and set(results["is_success"]) == {True, False}
    assert len(results) == record(run)["episodes"] == len(rlx.load(run).episodes())
    assert_counts_only_real_steps(run, 6)
    assert "warning" not in start("plot", run, "out=curve.png").wait().stderr


def test_the_score_samples_all_copies_when_many_end_together(train, run):
    keys = "algo=a2c", "algo.n_steps=2", "n_envs=2000", "total_timesteps=4000"
    train(*simulator("TorchDrift"), *keys).wait()
    last_copies = [copy for (copy,) in all_rows(run, ["copy"])[-100:]]
    assert np.histogram(last_copies, 4, (0, 2000))[0].min() >= 20


RESUMED = {
    "by replay": (*simulator("Walks"), *PPO, *NORMALIZED),
    "by its state_dict": (*simulator("SavedWalks"), *PPO, *NORMALIZED),
    "by replay, despite a state_dict": (*simulator("HalfSavedWalks"), *PPO),
    "off-policy": (*simulator("Walks"), *SAC),
    "with torch's generator": (*simulator("TorchDrift"), *PPO),
    "nested spaces": (*simulator("NestedWalks", mode="SameStep"), *PPO),
    "masks": (*simulator("MaskedWalks"), "algo=maskable_ppo", *PPO[1:]),
    "recurrent": (*simulator("MaskedWalks"), "algo=recurrent_ppo", "algo.use_masks=true", *PPO[1:]),
    "with a callback": (*simulator("TunedWalks"), *PPO, *callback("RaisesPay")),
    "in a worker": (*simulator("Walks"), *PPO, "hardware.vec=process"),
    "two ranks": (*simulator("Walks"), *PPO, *NORMALIZED, "hardware.ranks=2"),
    "Gymnasium's CartPole": ("env=CartPole-v1", "hardware.vec=native", *PPO, "recipe=sb3"),
    "EnvPool": ("env=envpool", "env.id=CartPole-v1", *PPO, "recipe=sb3"),
}
QUICKEST = "by replay", "by its state_dict"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[pytest.mark.long] * (name not in QUICKEST)
            + [needs_envpool] * (name == "EnvPool"),
        )
        for name in RESUMED
    ],
)
def test_a_resume_is_exact(train, start, run, tmp_path, name):
    keys, reference = RESUMED[name], tmp_path / "reference"
    if name == "by its state_dict":
        # It ignores its seed, so the reference is the same run before a rewind.
        train(*keys, "total_timesteps=600", "checkpoint.every=300", into=reference).wait()
        first = min(int(path.name) for path in reference.glob("checkpoints/[1-9]*"))
        resumed = start("fork", reference, f"checkpoint={first}", f"hydra.run.dir={run}").wait()
    else:
        train(*keys, "total_timesteps=600", into=reference).wait()
        train(*keys, "total_timesteps=300").wait()
        resumed = start("resume", run, "total_timesteps=600").wait()
    assert inexact_reasons(resumed) == []
    assert_same_run(run, reference)
    if name == "two ranks":
        assert_counts_only_real_steps(run, 12)


def test_a_simulator_that_does_not_repeat_says_that_its_resume_is_not_exact(train, start, run):
    train(*simulator("UnseededWalks"), *PPO, "total_timesteps=100").wait()
    (reason,) = inexact_reasons(start("resume", run, "total_timesteps=200").wait())
    assert "did not replay" in reason and record(run)["timesteps"] >= 200


def test_a_simulator_that_fails_is_replaced_and_gets_a_callbacks_call_once(train, run):
    keys = *simulator("TunedWalks", fails_at=20), *PPO, *callback("RaisesPay")
    assert "lost the connection" in train(*keys, "total_timesteps=300").wait().stderr
    assert {score / length for score, length, step in all_rows(run) if step > 80} == {2.0}


@pytest.mark.long
@pytest.mark.parametrize("change", ["n_envs=4", "env.kwargs.mode=SameStep"])
def test_a_fork_leaves_out_a_state_that_does_not_fit(train, start, run, change):
    train(*simulator("SavedWalks"), *PPO, "total_timesteps=100").wait()
    forked = start("fork", run, change, "total_timesteps=300", "hydra.run.dir=fork").wait()
    assert "does not fit the new settings" in forked.stderr


@pytest.mark.long
@pytest.mark.parametrize("name", ["NestedWalks", "MaskedWalks", "FiveWalks"])
def test_check_recipe_eval_and_export(start, run, tmp_path, name):
    report = start("check", *simulator(name), "total_timesteps=3000").wait().stdout
    assert "spends on its reset is left out" in report and "warning" not in report
    start(*report.splitlines()[-1].split()[1:], f"hydra.run.dir={run}").wait()
    assert record(run)["config"]["n_envs"] == (5 if name == "FiveWalks" else 4)
    scored = json.loads(start("eval", run, "json=true").wait().stdout)
    assert scored["mean"] == pytest.approx(record(run)["evaluation"])
    alone = tmp_path / "alone.zip"
    (run / "model.zip").rename(alone)
    words = *simulator(name), f"vecnormalize={run / 'vecnormalize.pkl'}", "json=true"
    assert json.loads(start("eval", alone, *words).wait().stdout)["mean"] == scored["mean"]
    start("record", run, "out=film.gif").wait()
    if importlib.util.find_spec("onnxruntime"):
        start("export", run, "out=policy.onnx").wait()


@pytest.mark.long
def test_the_recipe_learns_the_walk_as_well_as_on_single_environments(start, tmp_path):
    scores = []
    for name in "Walk", "Walks":
        keys = *simulator(name), "total_timesteps=30_000", "eval.episodes=200", "eval.every=0"
        start("train", *keys, f"hydra.run.dir={name}").wait()
        scores.append(record(tmp_path / name)["evaluation"])
    # The best policy leaves only the noise, which costs a quarter at each step.
    assert scores == pytest.approx([0.75 * LIMIT] * 2, abs=0.2)


@pytest.mark.long
def test_sweeps_and_searches(start, tmp_path):
    keys = *simulator("Walks"), "total_timesteps=2000", "parallel=2"
    start("train", "-m", *keys, "seed=0,1", "hydra.sweep.dir=sweep").wait()
    assert re.search(r"\b2\b", start("report", "sweep").wait().stdout)
    assert all_rows(tmp_path / "sweep/0") != all_rows(tmp_path / "sweep/1")
    budget = "tune.trials=2", "tune.finalists=1", "tune.seeds=2"
    assert "rlx report" in start("tune", *keys, *budget, "hydra.sweep.dir=search").wait().stdout


@pytest.mark.long
def test_a_parameter_server_counts_only_real_steps(train, run):
    train(
        *simulator("Walks"), "algo=a3c", "n_envs=6", "hardware.ranks=1", "total_timesteps=600"
    ).wait()
    assert_counts_only_real_steps(run, 6)


@pytest.mark.parametrize("is_built", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_sb3_vec_env_from_python(tmp_path, is_built):
    env = make_vec_env(Walk, 3) if is_built else lambda n_envs: make_vec_env(Walk, n_envs)
    words = "total_timesteps=500", "hardware.vec=inline", f"hydra.run.dir={tmp_path / 'run'}"
    run = rlx.train(*words, *["n_envs=3"] * (not is_built), env=env)
    assert set(run.episodes()["copy"]) == {0, 1, 2}
    assert len(run.evaluate(7).returns) == 7
    assert run.policy().predict(np.zeros(2, np.float32))[0].shape == (1,)
    assert rlx.resume(run, "total_timesteps=700").state == "finished"


@needs_envpool
@pytest.mark.long
def test_envpool_scores_whole_games_of_atari(train, start, run):
    keys = "env=envpool", "env.id=Breakout-v5", "algo=a2c", "n_envs=4", "total_timesteps=1600"
    train(*keys, "eval.episodes=0").wait()
    # A random game has five lives, and lasts well over a hundred steps.
    assert min(length for _, length, _ in all_rows(run)) > 100
    start("record", run, "out=film.gif", "max_steps=5").wait()
    assert "Did you mean" in start("train", "env=envpool", "env.id=Breakot-v5").wait(2).stderr
