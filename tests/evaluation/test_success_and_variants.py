"""Success rates, sums of `info`, and evaluation on a variant of the environment."""

import json

import pytest
from commands import all_rows, odd, record, scalars
from stable_baselines3.common.monitor import load_results

import rlx

SHORT = "algo=a2c", "total_timesteps=400"


def test_the_success_rate_appears_everywhere_with_no_key_set(train, start, run):
    command = train(*odd("Success"), *SHORT, "eval.episodes=8").wait()
    assert "Success: 25% in training, 25% in evaluation" in command.stdout
    assert load_results(str(run / "monitor"))["is_success"].sum() == 10
    logged = scalars(run / "tensorboard")
    assert logged["rollout/success_rate"][-1] == logged["eval/success_rate"][-1] == (400, 0.25)
    assert (run / "evaluations.csv").read_text().endswith(",0.25\n")
    for name in "status", "report":
        assert "25%" in start(name, run).wait().stdout.split()
    assert json.loads(start("eval", run, "json=true").wait().stdout)["success_rate"] == 0.25
    start("resume", run, "total_timesteps=420").wait()
    assert record(run)["success_rate"] == 10 / 42
    assert "a2c: 0.238" in start("plot", run, "y=success", "terminal=true").wait().stdout


@pytest.mark.long
def test_an_environment_without_success_shows_none(train, start, run):
    command = train(*odd(), *SHORT, "eval.episodes=2").wait()
    files = [run / "evaluations.csv", *run.glob("monitor/*.csv")]
    texts = [command.stdout, command.stderr, start("status", run).wait().stdout]
    texts += [file.read_text() for file in files]
    assert not any("success" in text.lower().replace(str(run).lower(), "") for text in texts)


@pytest.mark.long
def test_ranks_and_sweeps_pool_their_success(start, tmp_path):
    words = *odd("Success"), *SHORT, "recipe=sb3", "hardware.ranks=2", "eval.episodes=0"
    start("train", "-m", *words, "hydra.sweep.dir=sweep").wait()
    assert scalars(tmp_path / "sweep/0/tensorboard")["rollout/success_rate"][-1][0] == 400
    assert record(tmp_path / "sweep/0")["success_rate"] == 0.25


def test_the_terms_of_a_reward_are_summed_over_each_episode(train, start, run):
    keys = "env.info_sums=[fuel,terms.speed,feul]", "env.action_repeat=2", "algo.n_steps=4"
    message = train(*odd("Success"), "algo=a2c", "total_timesteps=12", *keys).wait().stderr
    assert "info had no feul" in message
    start("resume", run, "total_timesteps=20").wait()
    assert all_rows(run, ("fuel", "terms.speed", "feul")) == [(5, 55, 0)] * 4
    assert scalars(run / "tensorboard")["info_sums/fuel"][-1] == (20, 5)


@pytest.mark.long
def test_evaluation_runs_on_a_variant(train, start, run):
    train(*odd("Success"), *SHORT, "eval.episodes=2", "eval.kwargs.prize=3").wait()
    assert (record(run)["score"], record(run)["evaluation"]) == (10, 30)
    assert "prize=7 at 400 steps: 70.00" in start("eval", run, "env.kwargs.prize=7").wait().stdout
    assert "12.00" in start("eval", run, "env.max_episode_steps=4").wait().stdout
    assert rlx.load(run).evaluate(env_kwargs={"prize": 2}).mean == 20
    assert "do not fit" in start("eval", run, "env.kwargs.price=7").wait(2).stderr


@pytest.mark.parametrize(
    ("key", "message"), [("price=3", "do not fit"), ("acts=grid", "would not fit the variant")]
)
def test_a_bad_variant_is_refused_before_training(train, run, key, message):
    assert message in train(*odd(), *SHORT, "eval.episodes=1", f"eval.kwargs.{key}").wait(2).stderr
    assert not run.exists()


@pytest.mark.long
def test_a_policy_that_needs_its_randomness_is_also_scored_with_sampling(train, start, run):
    message = train(*odd("Alternating"), *SHORT, "eval.episodes=10").wait().stderr
    assert "warning: The deterministic policy scores 0.00, far below training's" in message
    assert "It relies on its randomness" in message
    result = json.loads(start("eval", run, "json=true").wait().stdout)
    sampled = json.loads(start("eval", run, "json=true", "deterministic=false").wait().stdout)
    assert result["mean"] == 0
    assert result["sampled_mean"] == sampled["mean"] > 3
    assert sampled["sampled_mean"] is None


@pytest.mark.long
def test_sb3s_own_success_rate_stays_out_of_the_curve(train, run):
    idle = "callbacks.idle._target_=stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes"
    train(
        *odd("Success"), "algo=a2c", "total_timesteps=600", idle, "callbacks.idle.max_episodes=99"
    ).wait()
    logged = scalars(run / "tensorboard")
    assert max(rate for _, rate in logged["rollout/success_rate"]) == 0.25
    assert logged["rollout/sb3_success_rate"][-1][1] == 1
