"""What an evaluation plays, and the numbers that it reports."""

import json
import math

import pytest
from commands import all_rows, contents, record, toy
from scipy import stats

from rlx.evaluation.scoring import EvaluatedEpisode, summarize


def test_the_summary_is_the_mean_the_sample_spread_and_students_interval():
    scores = [1.0, 2.0, 6.0]
    summary = summarize(7, [EvaluatedEpisode(score, 1, capped=score > 5) for score in scores])
    assert (summary.mean, summary.std, summary.capped) == (3.0, pytest.approx(math.sqrt(7)), 1)
    interval = stats.ttest_1samp(scores, 0).confidence_interval(0.95)
    assert (summary.ci_low, summary.ci_high) == pytest.approx(interval)


@pytest.mark.parametrize(
    "overrides",
    ["env=hopper algo=ppo algo.n_steps=128", "algo=a3c algo.lstm=true eval.deterministic=false"],
)
@pytest.mark.long
def test_eval_repeats_the_final_evaluation_from_the_saved_files(train, start, run, overrides):
    train(*overrides.split(), "total_timesteps=256", "eval.episodes=12").wait()
    before = contents(run)
    result = json.loads(start("eval", run, "json=true").wait().stdout)
    assert result["mean"] == pytest.approx(record(run)["evaluation"], rel=1e-4)
    assert len(result["returns"]) == 12
    assert len(set(result["returns"])) > 1
    assert contents(run) == before


@pytest.mark.long
def test_an_episode_that_never_ends_is_capped_and_stays_out_of_the_curve(train, start, run):
    train(
        *toy(length=0), "algo=a2c", "total_timesteps=20", "eval.episodes=3", "eval.max_steps=40"
    ).wait()
    assert (run / "evaluations.csv").read_text().splitlines()[1] == "20,40.0,0.0,40.0,40.0,3,3"
    assert all_rows(run) == []
    single = json.loads(start("eval", run, "episodes=1", "max_steps=7", "json=true").wait().stdout)
    assert (single["returns"], single["capped"], single["ci_low"]) == ([7], 1, None)
    assert "Use latest or one of 20" in start("eval", run, "checkpoint=5").wait(2).stderr


def test_atari_is_scored_on_whole_games_with_raw_rewards(train, start, run):
    train("env=pacman", "algo=a2c", "n_envs=1", "total_timesteps=5").wait()
    result = json.loads(start("eval", run, "episodes=1", "json=true").wait().stdout)
    # Every pellet is worth ten, and one life is shorter than this.
    assert result["returns"][0] >= 60
    assert result["returns"][0] % 10 == 0
    assert result["lengths"][0] > 350


def test_an_evaluation_that_crashes_only_warns(train, run):
    command = train(*toy("TrainsOnly"), "algo=a2c", "total_timesteps=50", "eval.episodes=1").wait()
    assert "warning: The evaluation at step 50 failed" in command.stderr
    assert record(run)["state"] == "finished"
