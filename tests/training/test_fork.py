"""A fork goes on from a checkpoint in a new folder, and leaves its parent alone."""

import json
import shutil

import pytest
import torch
from commands import (
    advice,
    all_rows,
    assert_same_run,
    callback,
    checkpoint_steps,
    contents,
    record,
    rows,
    scalars,
    toy,
    weights,
)
from stable_baselines3.common.save_util import load_from_zip_file

from rlx.runs.checkpoints import read_segments
from rlx.runs.folder import RunFolder

A2C = *toy("Levels"), "algo=a2c", "n_envs=2", "total_timesteps=600", "checkpoint.every=200"
SAC = "env=pendulum", "algo=sac", "algo.policy_kwargs.net_arch=[8]", "algo.batch_size=8"
SAC += "algo.buffer_size=250", "total_timesteps=600", "checkpoint.every=200"


@pytest.fixture
def child(tmp_path):
    return tmp_path / "child"


@pytest.fixture
def fork(start, run, child):
    return lambda *keys, of=run, into=child: start("fork", of, *keys, f"hydra.run.dir={into}")


@pytest.mark.parametrize(
    ("overrides", "step"),
    [([*A2C, *callback("Curriculum", every=30)], 200), (SAC, 400), (A2C, 0)],
    ids=["curriculum", "replay buffer", "from the start"],
)
@pytest.mark.long
def test_a_fork_with_no_change_equals_its_parent(train, fork, run, child, overrides, step):
    train(*overrides, "eval.episodes=1", "eval.every=200", "hardware.vec=inline").wait()
    before = contents(run)
    assert "not exact" not in fork(f"checkpoint={step}").wait().stderr
    assert_same_run(child, run)
    assert (child / "evaluations.csv").read_text() == (run / "evaluations.csv").read_text()
    assert (
        scalars(child / "tensorboard")["eval/mean_reward"]
        == scalars(run / "tensorboard")["eval/mean_reward"]
    )
    assert record(child)["parent"] == {"path": str(run), "step": step, "changed": []}
    assert contents(run) == before


@pytest.mark.long
def test_changed_hyperparameters_win_over_those_in_the_checkpoint(train, fork, run, child):
    train(*SAC, "algo.ent_coef=0.5", "algo.n_steps=2", "algo.action_noise=normal").wait()
    changes = (
        "algo.ent_coef=0.25 algo.gamma=0.5 algo.n_steps=3 algo.action_noise_std=0.75 "
        "algo.learning_rate=1e-5 algo.policy_kwargs.optimizer_kwargs.eps=0.125"
    )
    fork(*changes.split(), of=run / "checkpoints/400").wait()
    data, parameters, variables = load_from_zip_file(child / "model.zip")
    optimizer = parameters["critic.optimizer"]
    assert (optimizer["param_groups"][0]["lr"], optimizer["param_groups"][0]["eps"]) == (
        1e-5,
        0.125,
    )
    assert optimizer["state"][0]["step"] == 500
    assert (variables["ent_coef_tensor"], data["action_noise"]._sigma) == (0.25, 0.75)
    buffer = torch.load(child / "checkpoints/600/state.0.pt", weights_only=False)["replay"]
    assert (buffer["gamma"], buffer["n_steps"], buffer["full"]) == (0.5, 3, True)
    assert all_rows(child)[:2] == all_rows(run)[:2]
    assert all_rows(child)[2] != all_rows(run)[2]


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.long
def test_another_buffer_size_keeps_the_newest_transitions(train, start, fork, run, child, size):
    train(*SAC, "total_timesteps=400").wait()
    fork(f"algo.buffer_size={size}", "total_timesteps=401").wait()

    def rewards(folder, step):
        checkpoint = folder / f"checkpoints/{step}"
        names = json.loads((checkpoint / "manifest.json").read_text())["replay"]
        found = {}
        for last, arrays in read_segments(RunFolder(folder), names):
            found |= dict(enumerate(arrays["rewards"][:, 0], last + 1 - len(arrays["rewards"])))
        return [found[row] for row in range(last - 90, last)]

    assert rewards(child, 401)[:-1] == rewards(run, 400)[1:]
    fork(f"algo.buffer_size={size}", "total_timesteps=650", into=child.parent / "straight").wait()
    start("resume", child, "total_timesteps=650").wait()
    assert_same_run(child, child.parent / "straight")


def test_other_environment_arguments_hold_from_the_fork_on(train, fork, run, child):
    train(*A2C, "env.info_keys=[level]").wait()
    assert "not exact" not in fork("checkpoint=400", "env.kwargs.level=5", "n_envs=3").wait().stderr
    assert {(level, step > 400) for level, step in all_rows(child, ("level", "step"))} == {
        (1, False),
        (5, True),
    }
    for name, earlier in rows(run).items():
        kept = [row for row in earlier if row[2] <= 400]
        assert rows(child)[name][: len(kept)] == kept


def test_fresh_episodes_keep_their_place_in_a_curriculum(train, fork, child):
    keys = *toy("SavedLevels"), *callback("Curriculum", every=10_000), "env.info_keys=[level]"
    train(*A2C, *keys).wait()
    fork("checkpoint=400", "seed=1").wait()
    assert {level for level, step in all_rows(child, ("level", "step")) if step > 400} == {4}


@pytest.mark.long
def test_the_best_checkpoint_keeps_its_replay_buffer(train, fork, run, child):
    overrides = *toy("Fading"), "algo=dqn", "algo.buffer_size=50", "total_timesteps=800"
    keys = "eval.episodes=1", "eval.every=100", "checkpoint.every=100", "checkpoint.keep=1"
    train(*overrides, *keys, "hardware.vec=inline").wait()
    assert checkpoint_steps(run) == [300, 800]
    fork("checkpoint=best", "total_timesteps=304").wait()
    assert (record(child)["parent"]["step"], record(child)["timesteps"]) == (300, 304)


@pytest.mark.parametrize(
    ("key", "step"), [("algo.gamma=0.5", 600), ("algo.policy_kwargs.net_arch=[8, 8]", 0)]
)
@pytest.mark.long
def test_a_key_that_a_resume_refuses_comes_with_a_fork_that_works(
    train, start, run, tmp_path, key, step
):
    train(*A2C).wait()
    start(*advice(start("resume", run, key).wait(2).stderr)).wait()
    (child,) = tmp_path.glob("outputs/*/*")
    assert record(child)["parent"]["step"] == step < record(child)["timesteps"]
    assert record(child)["parent"]["changed"] == [key.partition("=")[0]]


@pytest.mark.long
def test_a_divergence_comes_with_a_fork_that_works(train, start, run, tmp_path):
    diverged = train(*SAC, "algo.learning_rate=1e20").wait(1)
    assert "diverged" in diverged.stderr
    assert "Finished 600 steps" in start(*advice(diverged.stdout)).wait().stdout


@pytest.mark.long
def test_a_run_without_checkpoints_comes_with_a_fork_from_its_weights(train, start, run, tmp_path):
    train(*A2C).wait()
    shutil.rmtree(run / "checkpoints")
    said = start("resume", run, "total_timesteps=800").wait(2).stderr
    start(*advice(said), said.split()[-1], "algo.learning_rate=0").wait()
    (child,) = tmp_path.glob("outputs/*/*")
    policy = [name for name in weights(run) if name.startswith("/parameters/policy/")]
    assert [weights(child)[name] for name in policy] == [weights(run)[name] for name in policy]


def test_what_cannot_go_on_from_a_checkpoint_is_refused(train, fork, run, child):
    train(*A2C).wait()
    for keys, message in {
        "algo.policy_kwargs.net_arch=[8] checkpoint=200": "Add checkpoint=0",
        "algo.gamma=0.5": "Add total_timesteps=1200",
        "checkpoint=300": "one of 200, 400, 600",
        "algo=ppo": "rlx train algo=ppo",
        "algo.gama=0.5": "Did you mean algo.gamma?",
        "checkpoint=soon": "checkpoint=soon is not valid",
    }.items():
        assert message in fork(*keys.split()).wait(2).stderr
    assert "inside the parent" in fork(into=run / "fork").wait(2).stderr
    assert not child.exists()
