"""A run's baselines and its held-out test."""

import json

import pandas as pd
import pytest
import scipy.stats
from commands import assert_same_run, record

from rlx.api.evaluation import evaluate
from rlx.runs.checkpoints import best_checkpoint
from rlx.runs.final_scores import Comparison, Returns, Verdict, read_final_scores
from rlx.runs.folder import RunFolder
from rlx.runs.run import Run

TASK = [
    "env=hand_rules:Echo-v0",
    "algo=a2c",
    "total_timesteps=40",
    "eval.episodes=4",
    "eval.every=10",
    "hardware.vec=inline",
]
SCORED = ["baselines=[random,hand_rules.echo,hand_rules.zero]", "test.kwargs.bonus=100"]


def scores(run):
    return read_final_scores(RunFolder(run))


def test_the_difference_is_paired():
    ours, theirs = [1.0, 12.0, 103.5], [0.0, 10.0, 102.0]
    comparison = Comparison(0, 0, {}, Returns(ours), {"rule": Returns(theirs)})
    difference = comparison.difference("rule")
    assert difference[1:] == pytest.approx(
        scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    )
    assert difference.verdict is Verdict.BEATS
    alone = Comparison(0, 0, {}, Returns([5.0]), {"rule": Returns([0.0])})
    assert alone.difference("rule").verdict is Verdict.UNCLEAR


def test_a_run_meets_its_baselines_and_tests_its_best_checkpoint(train, run, tmp_path):
    # Each update costs the policy more, so the last checkpoint is not the best.
    words = "algo._target_=user_code.Sinking", "env.frame_stack=2", "eval.kwargs.bonus=1"
    output = train(*TASK, *SCORED, *words).wait().stdout
    evaluation, test = scores(run).evaluation, scores(run).test
    assert evaluation.step == 40
    assert evaluation.policy.mean == pytest.approx(record(run)["evaluation"])
    assert evaluation.baselines["hand_rules.echo"].returns == [4] * 4
    assert "loses to hand_rules.echo (4.00)" in output and "beats hand_rules.zero" in output

    traced = evaluate(run, trace=tmp_path / "policy.csv")
    assert traced.returns == evaluation.policy.returns
    # The rule that does nothing pays the sum of what the policy was shown.
    shown = pd.read_csv(traced.trace).groupby("episode")["observation/0"].sum()
    assert evaluation.baselines["hand_rules.zero"].returns == pytest.approx(list(4 - shown))

    assert test.step == best_checkpoint(Run.open(run)).step < 40
    assert f"checkpoint=best at {test.step} steps" in output
    assert test.baselines["hand_rules.echo"].returns == [400] * 4
    again = evaluate(run, checkpoint="best", env_kwargs={"bonus": 100}, seed=test.seed)
    assert again.returns == test.policy.returns
    zero, zero_before = (part.baselines["hand_rules.zero"].mean for part in (test, evaluation))
    assert zero - 400 != pytest.approx(zero_before - 4), "the test has the evaluation's episodes"


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("baselines=hand_rules.broken", "IndexError"),
        ("baselines=[echo]", "baselines: echo is not a rule"),
        ("test.kwargs.bonsu=1", "With test.kwargs"),
    ],
)
def test_what_would_fail_at_the_end_is_refused_before_training(train, run, word, cause):
    assert cause in train(*TASK, word).wait(2).stderr
    assert not run.exists()


@pytest.mark.long
def test_scores_follow_resumes_and_forks_and_change_no_training(train, start, run, tmp_path):
    reference, fork = tmp_path / "reference", tmp_path / "fork"
    train(*TASK, "total_timesteps=80", into=reference).wait()
    train(*TASK, *SCORED).wait()
    start("resume", run, "total_timesteps=80").wait()
    assert_same_run(run, reference)
    assert scores(run).evaluation.step == 80
    assert scores(run / "set-aside/1").evaluation.step == 40

    start("fork", run, "test.kwargs.bonus=50", f"hydra.run.dir={fork}").wait()
    assert scores(fork).test.step == 80  # its only checkpoint
    assert scores(fork).test.baselines["hand_rules.echo"].returns == [200] * 4

    start("resume", reference, "baselines=hand_rules.broken").wait(2)
    assert record(reference)["config"]["baselines"] == []
    assert "Test:" in start("resume", reference, *SCORED).wait().stdout
    late, on_time = scores(reference), scores(run)
    assert (late.test, late.evaluation.baselines) == (on_time.test, on_time.evaluation.baselines)
    # One evaluation was played by the model in training, and the other by a loaded one.
    assert late.evaluation.policy.returns == pytest.approx(on_time.evaluation.policy.returns)


@pytest.mark.long
def test_a_search_scores_the_test_only_for_its_winner_and_the_defaults(start, tmp_path):
    search = "tune.trials=2", "tune.rungs=1", "tune.finalists=1", "tune.seeds=1", "parallel=1"
    words = "algo.learning_rate=0.1,0.001", "recipe=sb3", "hydra.sweep.dir=search"
    output = start("tune", *TASK, *SCORED, *search, *words).wait().stdout
    folder = tmp_path / "search"
    record = json.loads((folder / "sweep.json").read_text())
    runs = {job["folder"]: scores(folder / job["folder"]) for job in record["jobs"]}
    winner = next(run["trial"] for run in record["search"]["fresh"] if run["trial"])
    assert len(runs) == 4 and all(run.evaluation for run in runs.values())
    assert [name for name, run in runs.items() if run.test] == [
        winner,
        "seeds/defaults/1",
        f"seeds/{winner}/1",
    ]
    assert f"The defaults score {runs['seeds/defaults/1'].test.policy.mean:.2f}" in output
    assert f"Test: trial {winner} scores {runs[winner].test.policy.mean:.2f}" in output
