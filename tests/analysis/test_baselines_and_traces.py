import json
import re

import numpy as np
import pytest
from analysis.logs import rlx_run, svg_texts
from scipy import stats

from rlx.api.analysis import plot, report, status
from rlx.runs.final_scores import Comparison, FinalScores, Returns, write_final_scores
from rlx.runs.logs import Evaluation, append_evaluation
from rlx.runs.trace import TraceStep, write_trace

# The episodes differ far more than a policy and a rule do, so only pairing shows the difference.
RULE = np.array([0.0, 100.0, 200.0])


def scored_run(path, lead, test_lead=0.0, rule=RULE, **keys):
    run = rlx_run(path, [1, 2], **keys)

    def comparison(policy, kwargs):
        baselines = {"my.rule": Returns(list(rule)), "random": Returns(list(rule - 50))}
        return Comparison(200, keys.get("seed", 0), kwargs, Returns(list(policy)), baselines)

    policy = rule + lead + [-1, 0, 1]
    append_evaluation(run, Evaluation(200, policy.mean(), 1, 0, 0, 3, 0))
    test = comparison(rule + test_lead, {"year": 2024})
    write_final_scores(run, FinalScores(comparison(policy, {}), test))
    return run.path


@pytest.fixture
def study(tmp_path):
    """PPO beats the rule in its evaluation, and loses to it in the test."""
    for seed in range(3):
        scored_run(tmp_path / f"ppo{seed}", 10 + seed, -20 - seed, seed=seed)
        scored_run(tmp_path / f"a2c{seed}", seed - 1, seed - 2, seed=seed, algo="a2c")
    return tmp_path


def difference_of(found, configuration):
    rows = found.table.query(
        "configuration == 'my.rule (baseline)' and compared_with == @configuration"
    )
    return tuple(rows[["difference", "difference_low", "difference_high"]].iloc[0])


def test_the_interval_of_a_difference_is_over_runs_or_over_a_single_runs_episodes(study):
    for path, sample in (study, [10, 11, 12]), (study / "ppo0", [9, 10, 11]):
        interval = stats.ttest_1samp(sample, 0).confidence_interval()
        assert difference_of(report(path), "ppo") == pytest.approx((np.mean(sample), *interval))
    text = str(report(study))
    assert "ppo beats my.rule" in text and "a2c is not clearly different from my.rule" in text


@pytest.mark.parametrize("form", ["text", "markdown", "latex", "html"])
def test_every_format_has_the_baselines_row_and_the_difference(study, form):
    text = report(study, score="eval").render(form)
    assert text.count("my.rule (baseline)") == 1 and "11.0 [8.52, 13.5]" in text


def test_the_test_score_ranks_pairs_and_marks(rlx, study):
    (section,) = json.loads(rlx("report", ".", "score=test", "format=json").out)["environments"]
    marked = [
        (row["label"], row["test"], row["mark"]) for row in section["groups"] + section["baselines"]
    ]
    assert marked == [
        ("a2c", 99, "not clearly worse"),
        ("ppo", 79, None),
        ("my.rule (baseline)", 100, "best"),
        ("random (baseline)", 50, None),
    ]
    assert section["baselines"][0]["differences"][1]["verdict"] == "ppo loses to my.rule"
    rlx_run(study / "untested", [1], seed=9)
    rows = json.loads(rlx("status", ".", "json=true", "sort=test").out)
    assert [row["test"] for row in rows] == [100, 99, 98, 80, 79, 78, None]
    assert status(study / "ppo0")["test"].tolist() == [80]
    for words, said in ("untested", "test.kwargs"), (". target=5", "scored once"):
        refused = rlx("report", *words.split(), "score=test")
        assert refused.code == 2 and said in refused.err


def test_a_rule_is_not_averaged_over_different_tasks(tmp_path):
    for size in 1, 3:
        settings = {"env": {"kwargs": {"size": size}}}
        scored_run(tmp_path / str(size), 5, rule=RULE * size, settings=settings)
    table = report(tmp_path, labels=["small", "large"]).table.set_index("configuration")
    assert [table["eval"][f"my.rule (baseline of {name})"] for name in ("small", "large")] == [
        100,
        300,
    ]


def test_baselines_are_lines_in_the_panels_of_returns(rlx, study):
    figure = plot(study, y="reward,eval,length")
    levels = [
        [line.get_ydata()[0] for line in axes.lines if line.is_dashed()] for axes in figure.axes
    ]
    assert levels == [[100, 50], [100, 50], []]
    assert figure.axes[0].get_ylim()[1] > 100
    assert "my.rule (baseline)" in [text.get_text() for text in figure.legends[0].get_texts()]
    text = rlx("plot", ".", "terminal=true").out
    assert "-- my.rule (baseline): 100.0" in text and re.search("-{40}", text)


@pytest.fixture
def traces(tmp_path):
    for name, reward in ("ours", 2.0), ("rule", 1.0):
        episodes = [[TraceStep([0.5], 1, reward * k, False, False)] * 3 for k in (1, 10)]
        write_trace(tmp_path / f"{name}.csv", episodes)
    return tmp_path / "ours.csv", tmp_path / "rule.csv"


def test_traces_are_drawn_by_the_command_and_the_function(rlx, traces, tmp_path):
    outcome = rlx("plot", *traces, "episode=1", "labels=[A,B]", "out=t.svg")
    assert outcome.out == "Wrote t.svg\n"
    assert {"A: return 60.0", "B: return 30.0"} <= {*svg_texts(tmp_path / "t.svg")}
    figure = plot(traces, labels={"rule": "Rule"})
    texts = [text.get_text() for text in figure.legends[0].get_texts()]
    assert texts == ["Rule: return 3", "ours: return 6"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("ours.csv run", "run is not a trace"),
        ("ours.csv window=5", "window= does not apply to traces"),
        ("run episode=1", "episode= is for a trace"),
    ],
)
def test_what_does_not_apply_to_traces_is_refused(rlx, traces, tmp_path, words, said):
    rlx_run(tmp_path / "run", [1])
    outcome = rlx("plot", *words.split())
    assert outcome.code == 2 and said in outcome.err
