"""SB3 callbacks work unchanged, and a curriculum resumes exactly."""

import json
import signal

import numpy as np
import pytest
from commands import (
    all_rows,
    assert_same_run,
    callback,
    checkpoint_steps,
    has_saved_past,
    record,
    scalars,
    toy,
)

A2C = "algo=a2c", "n_envs=2"
LEVELS = *toy("Levels"), *A2C
DQN = "algo=dqn algo.policy_kwargs.net_arch=[8] algo.buffer_size=300 algo.learning_starts=20"


def spied(tmp_path):
    return json.loads((tmp_path / "spy.json").read_text())


@pytest.mark.parametrize("backend", ["hardware.vec=inline", "hardware.workers=2"])
def test_a_callback_gets_every_event_and_reaches_each_environment(train, run, tmp_path, backend):
    train(*LEVELS, *callback("Spy"), backend, "total_timesteps=100").wait()
    seen = spied(tmp_path)
    assert "".join(seen["events"]) == "initstart" + "(.....)" * 10 + "end"
    assert (seen["total"], seen["bonus"], seen["promoted"]) == (100, [0, 0.5], [3])
    assert (seen["has"], seen["missing"]) == ([True, False], "raised")
    assert seen["info"] == [{"level": 1}, {"level": 3}]
    assert sorted(map(tuple, seen["episodes"])) == sorted(all_rows(run, ("r", "l")))
    assert seen["buffered"] == len(seen["episodes"]) > 5
    assert seen["gradient"] > 0


@pytest.mark.long
def test_on_atari_an_episode_is_a_whole_game(train, run, tmp_path):
    train("env=breakout", *A2C, *callback("Spy"), "total_timesteps=500").wait()
    seen = spied(tmp_path)
    assert sorted(map(tuple, seen["episodes"])) == sorted(all_rows(run, ("r", "l"))) != []
    assert (seen["bonus"], seen["missing"]) == ([0, 0.5], "raised")
    assert all(0 <= info["lives"] <= 5 for info in seen["info"])


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_fast_rollout_shows_the_locals_that_sb3s_does(train, tmp_path, env):
    seen = {}
    for fast in "true", "false":
        overrides = "env=gym", f"env.id={env}", *A2C, *callback("Spy"), f"fast={fast}"
        train(*overrides, "total_timesteps=10", into=tmp_path / fast).wait()
        seen[fast] = spied(tmp_path)["locals"]
    assert seen["true"].keys() == seen["false"].keys() >= {"values", "log_probs", "obs_tensor"}
    for name, values in seen["false"].items():
        np.testing.assert_allclose(seen["true"][name], values, atol=1e-5, strict=True)


@pytest.mark.parametrize("algo", ["algo=ppo algo.n_steps=50 algo.batch_size=50", "algo=a2c", DQN])
def test_a_callback_that_only_watches_changes_nothing(train, run, tmp_path, algo):
    overrides = *toy("Levels"), *algo.split(), "total_timesteps=300"
    train(*overrides, into=tmp_path / "alone").wait()
    assert "stock SB3" not in train(*overrides, *callback("Watcher")).wait().stderr
    assert_same_run(run, tmp_path / "alone")


def test_a_layer_that_a_callback_freezes_stays_frozen(train, run):
    command = train(*LEVELS, *callback("Freezer"), "total_timesteps=150").wait()
    assert command.stderr.count("Updates now run on stock SB3") == 1
    sums = [value for _, value in scalars(run / "tensorboard")["frozen"]]
    assert len(sums) == 11
    assert len(set(sums)) == 1


@pytest.mark.parametrize("backend", ["inline", "process"])
@pytest.mark.long
def test_a_curriculum_resumes_exactly(train, start, run, tmp_path, backend):
    overrides = *LEVELS, *callback("Curriculum"), "total_timesteps=6000"
    train(*overrides, into=tmp_path / "reference").wait()
    first = train(*overrides, f"hardware.vec={backend}", "checkpoint.every=300")
    first.until(lambda: has_saved_past(run, 500)).signal(signal.SIGTERM).wait(143)
    # By then the environments have new seeds, and the first promotions lie before them.
    second = start("resume", run).until(lambda: has_saved_past(run, 3000))
    second.signal(signal.SIGKILL).wait(-9)
    assert checkpoint_steps(run)[-1] < 6000
    third = start("resume", run).wait()
    assert "not exact" not in second.stderr + third.stderr
    assert_same_run(run, tmp_path / "reference")
    assert max(score / length for score, length, _ in all_rows(run)) > 15


@pytest.mark.long
def test_an_environments_own_state_resumes_exactly(train, start, run, tmp_path):
    overrides = *toy("SelfPromoting"), *A2C
    train(*overrides, "total_timesteps=4000", into=tmp_path / "reference").wait()
    train(*overrides, "total_timesteps=2700").wait()
    assert "not exact" not in start("resume", run, "total_timesteps=4000").wait().stderr
    assert_same_run(run, tmp_path / "reference")


@pytest.mark.parametrize("name", ["Levels", "SavedLevels"])
def test_a_worker_that_is_replaced_keeps_its_place_in_the_curriculum(train, run, tmp_path, name):
    (tmp_path / "once").touch()
    env = toy(name, fault_at=60, once="once")
    overrides = *env, "algo=a2c", *callback("Curriculum", every=25), "env.info_keys=[level]"
    assert (
        "Replacing" in train(*overrides, "hardware.vec=process", "total_timesteps=95").wait().stderr
    )
    levels, steps = zip(*all_rows(run, ("level", "step")), strict=True)
    assert list(levels) == [4 + (step - 1) // 25 for step in steps]
    assert max(steps) > 75


@pytest.mark.parametrize(
    ("name", "reason"),
    [("Forgetful", "the state of Forgetful"), ("ReachesIn", "training_env.envs")],
)
def test_what_rlx_cannot_know_is_named(train, start, run, name, reason):
    train(*LEVELS, *callback(name), "total_timesteps=50").wait()
    (line,) = start("resume", run, "total_timesteps=60").wait().stderr.split("not exact")[1:]
    assert reason in line


@pytest.mark.parametrize("algo", ["algo=a2c", DQN])
@pytest.mark.long
def test_returning_false_finishes_the_run(train, start, run, tmp_path, algo):
    overrides = *toy("Levels"), *algo.split(), *callback("StopsAt", step=123), *callback("Spy")
    command = train(*overrides, "algo.learning_rate=1e-3", "eval.episodes=1", "n_envs=3").wait()
    assert "Finished 123 steps" in command.stdout
    assert "because StopsAt returned False" in command.stdout
    assert (record(run)["state"], checkpoint_steps(run)) == ("finished", [123])
    assert record(run)["evaluation"] is not None
    assert spied(tmp_path)["events"][-1] == "end"
    assert "has finished at 123 steps" in start("resume", run).wait().stdout
    assert "within a rollout" in start("resume", run, "total_timesteps=200").wait().stderr
    assert (record(run)["timesteps"] >= 200, record(run)["finish_reason"]) == (True, None)


@pytest.mark.long
def test_a_buffer_that_missed_a_step_still_resumes_exactly(train, start, run, tmp_path):
    overrides = *toy("Levels"), *DQN.split(), "algo.exploration_fraction=1e-9"
    for folder, budgets in (run, [401, 801]), (tmp_path / "reference", [801]):
        train(*overrides, *callback("StopsAt", step=101), into=folder).wait()
        for budget in budgets:
            start("resume", folder, f"total_timesteps={budget}", "checkpoint.every=50").wait()
    assert_same_run(run, tmp_path / "reference")


@pytest.mark.long
def test_sb3s_own_callbacks_work_from_a_config_group_and_resume_exactly(
    start, train, run, tmp_path
):
    (tmp_path / "conf/callbacks").mkdir(parents=True)
    (tmp_path / "conf/callbacks/stock.yaml").write_text(
        """
        saving:
          _target_: stable_baselines3.common.callbacks.EveryNTimesteps
          n_steps: 130
          callback: {_target_: CheckpointCallback, save_freq: 1, save_path: saved}
        logging: {_target_: LogEveryNTimesteps, n_steps: 100}
        enough: {_target_: StopTrainingOnMaxEpisodes, max_episodes: 5}
        """
    )
    keys = "--config-dir=conf", "callbacks=stock", "callbacks.enough.max_episodes=20"
    train(*toy(), *A2C, *keys, "total_timesteps=200").wait()
    assert "not exact" not in start("resume", run, "total_timesteps=1000").wait().stderr
    assert record(run)["timesteps"] == 400
    saved = sorted(path.name for path in tmp_path.glob("saved/*"))
    assert saved == [f"rl_model_{step}_steps.zip" for step in (130, 260, 390)]
    logged = scalars(run / "tensorboard")
    assert [step for step, _ in logged["time/fps"]] == [100, 200, 300, 400]
    assert {value for _, value in logged["rollout/ep_rew_mean"]} == {10}
    assert "at 130 steps: 10.00" in start("eval", f"saved/{saved[0]}", *toy()).wait().stdout


def test_sb3s_eval_callback_stops_at_its_threshold(train, run, tmp_path):
    (tmp_path / "conf/callbacks").mkdir(parents=True)
    (tmp_path / "conf/callbacks/scoring.yaml").write_text(
        """
        _target_: EvalCallback
        eval_env: {_target_: gymnasium.make, id: toy_envs:Toy-v0, length: 7}
        eval_freq: 20
        best_model_save_path: best
        callback_on_new_best: {_target_: StopTrainingOnRewardThreshold, reward_threshold: 7}
        """
    )
    train(*toy(), *A2C, "--config-dir=conf", "+callbacks=scoring", "eval.episodes=1").wait()
    assert record(run)["finish_reason"] == "EvalCallback returned False"
    logged = scalars(run / "tensorboard")
    assert (logged["eval/callback_mean_reward"], logged["eval/mean_reward"]) == (
        [(40, 7)],
        [(40, 10)],
    )
    assert (tmp_path / "best/best_model.zip").exists()


@pytest.mark.parametrize(
    ("overrides", "code", "message"),
    [
        (callback("Curriculum", evry=3), 2, "Did you mean every?"),
        (callback("StopsAt"), 2, "callbacks.StopsAt.step"),
        (callback("Stepless"), 2, "lacks _on_step"),
        (callback("Stateless"), 2, "no callback"),
        (callback("ForgetsToReturn"), 2, "ForgetsToReturn returned None"),
        (callback("Divides"), 1, "ZeroDivisionError"),
        (["callbacks.mine.every=3"], 2, "add callbacks.mine._target_"),
        (["callbacks=mine"], 2, "callbacks"),
        ([*callback("Watcher"), "hardware.ranks=2"], 2, "Callbacks cannot run on several ranks"),
    ],
)
def test_a_mistake_is_told_once_and_leaves_no_folder(start, tmp_path, overrides, code, message):
    said = start("train", *overrides).wait(code).stderr
    assert message in said
    assert said.count("Traceback") == (code == 1)
    assert list(tmp_path.iterdir()) == []
