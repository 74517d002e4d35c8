import csv
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
from analysis.logs import rlx_run, svg_texts, write
from scipy import stats

from rlx.analysis.report import statistics
from rlx.analysis.report.formats import escape_latex
from rlx.runs.logs import Evaluation, append_evaluation

ODD = r"[a_b] 50% & $x^2$ #1 {~} \ <|> \"é\" ą ð γ 日本 --"  # noqa: RUF001


def evaluated(run, *scores):
    for at, score in enumerate(scores, 1):
        append_evaluation(run, Evaluation(200 * at, score, 1, score - 1, score + 1, 5, 0))


@pytest.fixture
def study(tmp_path):
    """PPO trains to the higher score, and A2C evaluates higher."""
    for env_id, scale in ("ALE/Pong-v5", 1), ("ALE/Breakout-v5", 2), ("Hopper-v5", 100):
        for algo, trains, evaluates in ("ppo", 8, 2), ("a2c", 4, 6):
            for seed in range(4):
                rewards = [0, 0, *[scale * (trains + seed)] * 2]
                run = rlx_run(
                    tmp_path / f"{env_id[-7:]}-{algo}-{seed}",
                    rewards,
                    env_id=env_id,
                    algo=algo,
                    seed=seed,
                )
                evaluated(run, 0, scale * (evaluates + seed))
    return tmp_path


def report_of(rlx, *words):
    outcome = rlx("report", ".", "format=json", "window=2", *words)
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def test_score_chooses_what_is_ranked_and_tested_and_a_disagreement_is_named(rlx, study):
    by_training = report_of(rlx, "env=Hopper-v5")["environments"][0]
    ppo, a2c = by_training["groups"]
    assert (ppo["label"], ppo["final_score"], ppo["evaluation"]) == ("ppo", 950, 350)
    assert "Evaluation puts a2c first, not ppo. score=eval ranks by it." in by_training["notes"]
    by_evaluation = report_of(rlx, "env=Hopper-v5", "score=eval", "target=700")["environments"][0]
    a2c = by_evaluation["groups"][0]
    assert (a2c["label"], a2c["final_score"], a2c["iqm"]["value"]) == ("a2c", 550, 750)
    assert by_evaluation["comparisons"][0]["verdict"] == "a2c is better"
    assert [run["steps_to_target"] for run in a2c["runs"]] == [None, 400, 400, 400]
    refused = rlx("report", ".", "score=success")
    assert refused.code == 2 and "is_success" in refused.err


def test_scores_are_normalised_by_the_published_table_or_by_the_runs(rlx, study):
    overall = report_of(rlx)["aggregate"]
    scales = {row["environment"]: (row["low"], row["high"]) for row in overall["references"]}
    assert scales == {"Pong": (-20.7, 14.6), "Breakout": (1.7, 30.5), "Hopper-v5": (200, 1100)}
    ppo = overall["groups"][0]
    assert ppo["scores"]["Pong"][0] == pytest.approx(28.7 / 35.3)
    matrix = np.array(list(ppo["scores"].values()))
    assert ppo["iqm"]["value"] == pytest.approx(stats.trim_mean(matrix, 0.25, axis=None))
    assert ppo["median"]["value"] == pytest.approx(np.median(matrix.mean(axis=1)))
    assert ppo["optimality_gap"]["value"] == pytest.approx(1 - matrix.mean())
    threshold, above = ppo["profile"][55]
    assert 0 < above["value"] == pytest.approx(np.mean(matrix > threshold)) != 1
    assert ppo["efficiency"][-1] == [400, pytest.approx(ppo["iqm"], abs=0.01)]
    # The first episode ends at step 100 with a return of 0, and a stage may lie 5% before it.
    starts = np.repeat([-low / (high - low) for low, high in scales.values()], 4)
    stage, iqm = ppo["efficiency"][0]
    assert (stage, iqm["value"]) == pytest.approx((96, stats.trim_mean(starts, 0.25)))


def test_the_intervals_match_those_of_rliable():
    """The figures are those of rliable 1.2.0, with 50,000 resamples."""
    strata = list(np.random.default_rng(1).gamma(2, 0.4, (6, 5)))
    expected = {
        statistics.iqm_over: (0.600002, 0.496, 0.719),
        statistics.median_over: (0.727945, 0.496, 0.847),
        statistics.mean_over: (0.692863, 0.556, 0.849),
        statistics.optimality_gap: (0.391228, 0.31, 0.472),
    }
    for metric, (value, low, high) in expected.items():
        found = statistics.stratified_bootstrap(metric, strata)
        assert found.value == pytest.approx(value, abs=1e-6)
        assert (found.low, found.high) == pytest.approx((low, high), abs=0.01)


def test_an_environment_with_more_runs_weighs_no_more():
    few, many = np.array([0.0, 0.0]), np.ones(14)
    assert (
        statistics.iqm_over([few, many]) == statistics.mean_over([few, many]) == pytest.approx(0.5)
    )


def test_a_configuration_that_lacks_an_environment_is_left_out_with_a_note(rlx, study):
    rlx_run(study / "dqn", [1, 2], env_id="ALE/Pong-v5", algo="dqn")
    overall = report_of(rlx)["aggregate"]
    assert [group["label"] for group in overall["groups"]] == ["ppo", "a2c"]
    assert "Left out, since they lack an environment: dqn." in overall["notes"]
    assert report_of(rlx, "env=Hopper-v5")["aggregate"] is None


@pytest.mark.parametrize(
    "content",
    [
        b"Hopper-v5,0.5,2000\n",
        "\ufeffenv, low, high\r\n\r\n Hopper-v5 , 0.5, 2e3,\r\n".encode(),
        "Umgebung;Zufall;Höchstwert\nHopper-v5;0,5;2000\n".encode("cp1252"),
        "env\tlow\thigh\nHopper-v5\t0.5\t2000\n".encode("utf-16"),
    ],
)
def test_a_reference_file_is_read_in_any_encoding_and_delimiter(rlx, study, content):
    write(study / "scales.csv", content)
    found = report_of(rlx, "reference=scales.csv")["aggregate"]["references"]
    assert {"environment": "Hopper-v5", "low": 0.5, "high": 2000, "rule": "scales.csv"} in found


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("Hoper-v5,0,1", "no line for Hopper-v5. Did you mean Hoper-v5?"),
        ("Hopper-v5,0,3,200", "line 1: it has 4 cells"),
        ("Hopper-v5;0;3,200", "may mark thousands or decimals"),
        ("Hopper-v5,5,5", "below the high one"),
        ("Hopper-v5,0,1\nHopper-v5,0,2", "line 2: Hopper-v5 has a line already"),
    ],
)
def test_bad_references_are_refused(rlx, study, content, said):
    write(study / "scales.csv", content)
    outcome = rlx("report", ".", "reference=scales.csv")
    assert outcome.code == 2 and said in outcome.err


def test_csv_has_every_number_and_keeps_text_as_text(rlx, study):
    rlx_run(study / "odd", [1, 2], env_id="=SUM(A1)")
    rows = list(csv.DictReader(io.StringIO(rlx("report", ".", "format=csv", "window=2").out)))
    found = {(row["environment"], row["configuration"]): row for row in rows}
    assert [found["Hopper-v5", "a2c"][key] for key in ("runs", "train", "eval")] == [
        "4",
        "550",
        "750",
    ]
    assert 0 < float(found["all, normalised", "ppo"]["optimality_gap"]) < 1
    assert ("'=SUM(A1)", "ppo") in found


def test_latex_has_a_row_for_each_environment(rlx, study):
    table = rlx("report", ".", "format=latex", "window=2", "score=eval").out
    assert "Environment & a2c & ppo \\\\" in table
    assert r"Hopper-v5 & \textbf{750.0 $\pm$ 129.1} & 350.0 $\pm$ 129.1 \\" in table
    assert escape_latex("a_b 5% γ 日") == r"a\_b 5\% $\gamma$ U+65E5"  # noqa: RUF001


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize("environments", [[ODD], [ODD, "*b"]])
@pytest.mark.long
def test_latex_compiles_whatever_users_write(rlx, tmp_path, environments):
    every_letter = "".join(map(chr, [*range(33, 127), *range(0xA1, 0x180), *range(0x3B1, 0x3CA)]))
    for at, env_id in enumerate(environments):
        for job, label in enumerate([ODD, every_letter]):
            rlx_run(tmp_path / f"{at}{job}", [-job, -1], env_id=env_id, algo=label)
    assert rlx("report", ".", "out=table.tex").code == 0
    paper = r"\documentclass{article}\begin{document}\input{table}\end{document}"
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", paper]
    compiled = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout[-1500:]


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        ("metrics", "Optimality gap"),
        ("profile", "Fraction of runs above τ"),
        ("efficiency", "Timesteps"),
    ],
)
def test_each_figure_across_environments_can_be_written(rlx, study, figure, text):
    assert rlx("report", ".", "out=f.svg", f"figure={figure}", "width=3.3").code == 0
    assert {text, "ppo", "a2c"} <= {*svg_texts(study / "f.svg")}


def test_only_the_published_table_makes_scores_human_normalised(rlx, study):
    write(study / "humanoid.csv", "Pong,0,9\nBreakout,0,9\n")
    for words, unit in ([], "Human-normalised"), (["reference=humanoid.csv"], "Normalised"):
        assert rlx("report", ".", "env=ALE/*", "out=f.svg", *words).code == 0
        assert f"{unit} score" in svg_texts(study / "f.svg")
