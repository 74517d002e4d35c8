import json
import re

import pytest
from analysis.logs import rlx_run, svg_texts

from rlx.analysis.labels import parse_labels
from rlx.analysis.loading import load_runs
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.chart import build_chart
from rlx.api.analysis import report


def chart_of(*paths, **options):
    return build_chart(load_runs(paths), PlotOptions(**options))


def finals_of(*paths, **options):
    chart = chart_of(*paths, **options)
    finals = {line.label: line.curve.y[-1] for line in chart.panels[0].lines}
    return [(label, finals[label]) for label in chart.legend()]


@pytest.fixture
def study(tmp_path):
    """PPO is best, DQN is just behind it, and A2C is far behind."""
    for algo, score in ("a2c", 10), ("dqn", 49), ("ppo", 50):
        for seed in range(4):
            rlx_run(tmp_path / algo / str(seed), [score + 2 * seed] * 2, algo=algo, seed=seed)
    return tmp_path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[PPO (ours), 1e-3,#2 & co]", ["PPO (ours)", "1e-3", "#2 & co"]),
        ("a,'b, c',it's", ["a", "b, c", "it's"]),
        ('["say \\"é\\""]', ['say "é"']),
        ("{ppo, gamma=0.9: PPO: long,'a:b':c}", {"ppo, gamma=0.9": "PPO: long", "a:b": "c"}),
    ],
)
def test_names_stay_as_typed(text, expected):
    assert parse_labels(text) == expected


def test_labels_rename_and_order_paths_or_groups(study):
    assert finals_of(study / "ppo", study / "a2c", labels="[x,y]") == [("x", 53), ("y", 13)]
    assert finals_of(study, labels="[x,y,z]") == [("x", 13), ("y", 52), ("z", 53)]
    assert finals_of(study, labels="[PPO,x,A2C]") == [("PPO", 53), ("x", 52), ("A2C", 13)]
    assert finals_of(study, labels="{ppo:x,a2c:y}") == [("x", 53), ("y", 13), ("dqn", 52)]
    seeds = [study / "ppo" / str(seed) for seed in range(3)]
    assert finals_of(*seeds, labels="[x,y,y]") == [("x", 50), ("y", 53)]


def test_labels_reach_the_figure_and_every_table(rlx, study):
    assert rlx("plot", "ppo", "a2c", "labels=[$5 _a,1e-3]", "out=p.svg").code == 0
    assert {"$5 _a (4 runs)", "1e-3 (4 runs)"} <= {*svg_texts(study / "p.svg")}
    found = report(study, labels={"a2c": 'Old, "slow"', "ppo": "New"})
    assert list(found.table["configuration"]) == ['Old, "slow"', "New", "dqn"]
    assert "New is better" in str(found)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (". labels=[x,y]", "2 names for 3 groups: a2c; dqn; ppo"),
        (". labels={pop:x}", "no group has the label pop"),
        (". labels=[x,,y]", "lacks a name"),
        (". labels=[Our", "Quote the whole word"),
        ("a2c . labels=[x,y]", "different experiments: dqn; ppo"),
        (". labels=[x] by=rank", "not ranks or files"),
    ],
)
def test_labels_that_do_not_fit_are_refused(rlx, study, words, said):
    outcome = rlx("plot", *words.split())
    assert outcome.code == 2 and said in outcome.err


@pytest.mark.parametrize("band", ["ci", "std"])
def test_a_band_stays_within_the_returns_that_the_runs_had(tmp_path, band):
    for seed, last in enumerate([500, 500, 20]):
        rlx_run(tmp_path / str(seed), [9, 100 + seed, last], seed=seed)
    pooled = chart_of(tmp_path, window=1, band=band).panels[0].lines[0].pooled
    assert (pooled.low.min(), pooled.high.max(), pooled.is_clipped) == (9, 500, True)


def test_the_best_entry_and_those_not_clearly_worse_are_marked(rlx, study):
    markdown, latex = (rlx("report", ".", f"format={form}").out for form in ("markdown", "latex"))
    assert re.findall(r"(\*+)(\d+)\.0 ±", markdown) == [("**", "53"), ("*", "52")]
    assert re.findall(r"\\(\w+)\{(\d+)\.0", latex) == [("textbf", "53"), ("underline", "52")]
    assert "*" not in rlx("report", "ppo", "format=markdown").out


def test_across_environments_the_smallest_gap_is_best(rlx, study):
    for algo, score in ("a2c", 1), ("ppo", 9):
        for seed in range(2):
            rewards = [0] * 10 + [score + seed] * 10
            rlx_run(
                study / f"pong{algo}{seed}", rewards, algo=algo, seed=seed, env_id="ALE/Pong-v5"
            )
    (study / "scales.csv").write_text("CartPole-v1,0,100\n")
    text = rlx("report", ".", "format=markdown", "reference=scales.csv").out.split("## Across")[1]
    rows = {line.split()[1]: line for line in text.splitlines() if line.startswith("| ")}
    assert (rows["ppo"].count("**"), rows["a2c"].count("*")) == (8, 0)


def test_labels_leave_out_keys_that_differ_only_in_another_environment(rlx, tmp_path):
    for steps in 8, 16:
        words = [f"algo.n_steps={steps}"]
        rlx_run(
            tmp_path / f"a{steps}",
            [steps],
            env_id="A-v0",
            tuned={"n_steps": steps},
            overrides=words,
        )
    for algo, steps in ("a2c", 5), ("ppo", 32):
        rlx_run(tmp_path / f"b{algo}", [steps], env_id="B-v0", algo=algo, tuned={"n_steps": steps})
    sections = json.loads(rlx("report", ".", "format=json").out)["environments"]
    assert [[group["label"] for group in section["groups"]] for section in sections] == [
        ["ppo, n_steps=16", "ppo, n_steps=8"],
        ["ppo", "a2c"],
    ]
