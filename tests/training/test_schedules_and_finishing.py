import math

import pytest
from commands import checkpoint_steps, record, scalars, toy

FADING = *toy("Fading"), "algo=a2c", "hardware.vec=inline", "eval.episodes=1", "eval.every=100"


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        ("cos_2e-3", lambda done: 1e-3 * (1 + math.cos(math.pi * done))),
        ("user_code.halves", lambda done: 1e-3 if done < 0.5 else 1e-4),
    ],
)
def test_a_schedule_sets_the_rate_of_each_update(train, run, schedule, rate):
    # With a callback, every update is logged.
    watched = "callbacks.log._target_=user_code.Watcher"
    train(
        *toy(), "algo=a2c", f"algo.learning_rate={schedule}", "total_timesteps=40", watched
    ).wait()
    steps, rates = zip(*scalars(run / "tensorboard")["train/learning_rate"], strict=True)
    assert steps == tuple(range(5, 41, 5))
    assert rates == pytest.approx([rate(step / 40) for step in steps])


def test_a_run_finishes_at_its_score_and_goes_on_under_a_higher_one(train, start, run):
    # Its evaluations give 8, 9, 10, 9, 8 and so on.
    assert "9.00 reached stop.score=8.5" in train(*FADING, "stop.score=8.5").wait().stdout
    assert (record(run)["state"], record(run)["timesteps"]) == ("finished", 200)
    assert "has finished at 200 steps" in start("resume", run).wait().stdout
    start("resume", run, "stop.score=10").wait()
    assert record(run)["timesteps"] == 300


def test_patience_counts_evaluations_over_a_resume(train, start, run):
    train(*FADING, "stop.patience=2", "total_timesteps=400").wait()
    assert record(run)["finish_reason"] is None
    assert "did not beat 10.00" in start("resume", run, "total_timesteps=2000").wait().stdout
    assert checkpoint_steps(run)[-1] == 500


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_run_finishes_after_its_minutes_with_a_last_evaluation(train, run, ranks):
    limit = "stop.minutes=0.01", "total_timesteps=1e9", f"hardware.ranks={ranks}"
    train(*toy(), "algo=a2c", *limit, "eval.episodes=1", "eval.every=0").wait()
    assert (record(run)["state"], record(run)["evaluation"]) == ("finished", 10)
    assert record(run)["elapsed"] >= 0.6
    assert "stop.minutes" in record(run)["finish_reason"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stop.score=400 eval.every=0", "Add eval.every=5000."),
        ("algo.learning_rate=cos_fast", "cos_NUMBER"),
        ("algo.learning_rate=user_code.makes_schedule", "returns a number"),
        ("algo.clip_range=user_code.halfs", "Did you mean halves?"),
    ],
)
def test_a_rule_or_schedule_that_cannot_work_is_refused(start, tmp_path, overrides, message):
    assert message in start("train", *overrides.split()).wait(2).stderr
    assert list(tmp_path.iterdir()) == []
