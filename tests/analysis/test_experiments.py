"""Runs are pooled only if they are independent repeats of one experiment."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from analysis.logs import csv_rows, rlx_run, svg_texts, write

from rlx import load_episodes
from rlx.analysis.loading import load_runs
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.chart import build_chart
from rlx.config.sweeps import TuneConfig
from rlx.runs.folder import SweepFolder
from rlx.runs.logs import Evaluation, append_evaluation
from rlx.runs.record import Change, Incident, Parent
from rlx.runs.sweep import Score, SearchRecord, SeedRun, SweepRecord, Trial, write_sweep


def report_of(rlx, *words):
    outcome = rlx("report", ".", "format=json", *words)
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def groups_of(rlx, *words):
    """By label, the runs of each group, and how many of them are independent."""
    (section,) = report_of(rlx, *words)["environments"]
    return {g["label"]: (len(g["runs"]), g["independent_runs"]) for g in section["groups"]}


def fork(path, rewards, *, of, step=200, seed, changes=(), **more):
    """A fork with a new seed, of the run that had the seed `of`. That run has been deleted."""
    changes = [Change(step, "seed", of), *changes]
    parent = Parent("/gone", step, [change.key for change in changes])
    fields = {"parent": parent, "changes": changes, "origin": 1.0 + of, "started": 100.0 + seed}
    return rlx_run(path, rewards, seed=seed, **fields, **more)


def evaluated(run, step, mean, capped=0):
    append_evaluation(run, Evaluation(step, mean, 0, mean, mean, 4, capped))


def test_forks_of_two_parents_are_compared_as_one_run_against_one(rlx, tmp_path):
    for seed in range(1, 6):
        fork(tmp_path / f"a{seed}", [0, 0, 10 + seed], of=0, seed=seed, algo="a2c")
        fork(tmp_path / f"p{seed}", [0, 0, 20 + seed], of=9, seed=seed + 10)
    (section,) = report_of(rlx, "target=12")["environments"]
    ppo, a2c = section["groups"]
    assert (ppo["score"], ppo["score_std"], ppo["iqm"]["low"]) == (23, None, None)
    assert (a2c["target"]["reached"], a2c["target"]["never_reached"]) == (1, 0)
    (comparison,) = section["comparisons"]
    assert (comparison["p_value"], comparison["verdict"]) == (1, "too few seeds to tell")
    text = rlx("report", ".").out
    assert "5 (1 independent)" in text and "share a history (forks of one run)" in text
    rows = csv.DictReader(io.StringIO(rlx("report", ".", "format=csv").out))
    assert [(row["runs"], row["independent_runs"]) for row in rows] == [("5", "1")] * 2


def test_copies_forks_and_equal_seeds_count_as_one_run_in_means_and_bands(rlx, tmp_path):
    rlx_run(tmp_path / "first", [10] * 4, started=1.0)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    rlx_run(tmp_path / "twin", [10] * 4, started=5.0)
    fork(tmp_path / "fork", [10] * 4, of=0, seed=1)
    rlx_run(tmp_path / "second", [0, 80, 40, 40], seed=1, started=2.0)
    (group,) = report_of(rlx)["environments"][0]["groups"]
    assert (group["score"], group["score_std"]) == (25, pytest.approx(np.std([10, 40], ddof=1)))
    runs = load_runs([tmp_path])
    # The second run's earlier episodes leave its band room, which final scores alone do not.
    curves = PlotOptions(band="std", window=1), 25 + 450**0.5
    for options, high in curves, (PlotOptions(band="std", window=1, x="algo.learning_rate"), 40):
        (line,) = build_chart(runs, options).panels[0].lines
        assert (line.curve.y[-1], line.pooled.high[-1]) == pytest.approx((25, high))
    assert "ppo (5 runs, 2 independent)" in rlx("plot", ".", "terminal=true").out
    lineage = load_episodes(tmp_path).groupby("run", observed=True).lineage.first()
    assert set(lineage.index[lineage != lineage["first"]]) == {"second"}
    rows = json.loads(rlx("status", ".", "json=true").out)
    assert (len({row["experiment"] for row in rows}), len({row["lineage"] for row in rows})) == (
        1,
        2,
    )


def test_shared_history_counts_once_across_environments(rlx, tmp_path):
    for env_id in "A-v0", "B-v0":
        for copy in range(3):
            rlx_run(tmp_path / f"{env_id}{copy}", [0, 0, 10, 10], env_id=env_id)
        rlx_run(tmp_path / env_id, [0, 0, 5, 5], env_id=env_id, seed=1)
    (group,) = report_of(rlx, "window=2")["aggregate"]["groups"]
    assert (group["runs"], group["independent_runs"], group["mean"]["value"]) == (8, 4, 0.5 + 1 / 6)


def test_a_short_fork_has_only_its_own_score(rlx, tmp_path):
    changes = [Change(2000, "algo.gamma", 0.5)]
    fork(tmp_path / "short", [100] * 20 + [1, 3], of=0, step=2000, seed=1, changes=changes)
    evaluated(fork(tmp_path / "unstarted", [100] * 20, of=0, step=2000, seed=2), 2000, 100)
    groups = report_of(rlx)["environments"][0]["groups"]
    scores = {run["name"]: (run["score"], run["evaluation"]) for g in groups for run in g["runs"]}
    assert scores == {"short": (2, None), "unstarted": (None, None)}
    rows = json.loads(rlx("status", ".", "json=true").out)
    assert [(row["score"], row["evaluation"]) for row in rows] == [(2, None), (None, None)]
    assert "ppo: 2\n" in rlx("plot", "short", "csv=e.csv", "terminal=true").out
    assert [row["smoothed"] for row in csv_rows(tmp_path / "e.csv")[-3:]] == ["100", "1", "2"]


def test_a_fork_with_no_episode_of_its_own_has_no_final_value_to_plot(rlx, tmp_path):
    fork(tmp_path / "unstarted", [100] * 20, of=0, step=2000, seed=2)
    refused = rlx("plot", "unstarted", "x=learning_rate")
    assert refused.code == 2 and "since its settings last changed" in refused.err


def test_an_evaluation_from_before_the_variant_changed_is_not_the_runs_score(rlx, tmp_path):
    changes, keys = [Change(200, "eval.kwargs.wind", 0)], {"eval": {"kwargs": {"wind": 9}}}
    evaluated(rlx_run(tmp_path / "0", [3] * 4, changes=changes, settings=keys), 200, 50)
    evaluated(rlx_run(tmp_path / "1", [1] * 4, seed=1, settings=keys), 400, 5)
    groups = report_of(rlx)["environments"][0]["groups"]
    found = [(group["label"], group["final_score"], group["evaluation"]) for group in groups]
    assert found == [("eval.kwargs.wind was 0 until step 200", 3, None), ("ppo", 1, 5)]


def test_a_fork_is_no_repeat_of_a_run_that_had_its_settings_from_the_start(rlx, tmp_path):
    rlx_run(tmp_path / "plain", [1] * 4, seed=5)
    for seed in 0, 1:
        changes = [Change(200, "algo.gamma", 0.5)]
        fork(tmp_path / str(seed), [2] * 4, of=seed, seed=7, changes=changes)
    assert groups_of(rlx) == {"gamma was 0.5 until step 200": (2, 2), "ppo": (1, 1)}


def test_init_counts_by_its_weights_and_is_a_shared_history(rlx, tmp_path):
    starts = [("a", "1" * 16), ("moved", "1" * 16), ("a", "2" * 16)]
    for seed, (path, weights) in enumerate(starts):
        rlx_run(tmp_path / str(seed), [1], seed=seed, settings={"init": path}, init_weights=weights)
    assert groups_of(rlx) == {"init=a #111111": (2, 1), "init=a #222222": (1, 1)}


@pytest.mark.parametrize(
    ("algo", "settings", "is_apart"),
    [
        ("ppo", {}, False),
        ("sac", {}, False),
        ("ppo", {"algo": {"learning_rate": "cos_0.1"}}, True),
        ("ppo", {"algo": {"clip_range": "lin_0.2"}}, True),
        ("dqn", {}, True),
        ("dqn", {"algo": {"exploration_fraction": 1e-9}}, False),
        ("dqn", {"algo": {"exploration_initial_eps": 0.05}}, False),
        ("ppo", {"algo": {"_target_": "mine.Annealed"}}, True),
    ],
)
def test_a_new_budget_separates_runs_only_if_something_depends_on_it(
    rlx, tmp_path, algo, settings, is_apart
):
    alike = {"algo": algo, "settings": settings | {"total_timesteps": 400}, "sources": {}}
    rlx_run(tmp_path / "straight", [1] * 4, **alike)
    rlx_run(tmp_path / "0", [1] * 4, seed=1, changes=[Change(200, "total_timesteps", 200)], **alike)
    # An earlier release recorded no changes, and left the first command's as they were.
    old = {"incidents": [Incident("resume", 200, "")], **alike, "format": 1, "changes": None}
    rlx_run(tmp_path / "typed", [1] * 4, seed=2, overrides=["total_timesteps=2e2"], **old)
    write(
        rlx_run(tmp_path / "tuned", [1] * 4, seed=3, **old).path / ".hydra/config.yaml",
        "total_timesteps: 200\n",
    )
    apart = {"total_timesteps was 200 until step 200": (3, 3), algo: (1, 1)}
    assert groups_of(rlx) == (apart if is_apart else {algo: (4, 4)})


def test_the_algorithm_is_labelled_as_it_was_typed(rlx, tmp_path):
    own = {"_target_": "mine.Slow"}
    rlx_run(tmp_path / "0", [1], overrides=["algo=ppo"])
    rlx_run(tmp_path / "1", [2], tuned=own | {"label": "slow"}, sources={})
    rlx_run(tmp_path / "2", [2], tuned=own, overrides=["algo=slow"], seed=1, sources={}, format=1)
    assert groups_of(rlx) == groups_of(rlx, "by=algo") == {"slow": (2, 2), "ppo": (1, 1)}
    assert groups_of(rlx, "algo=ppo") == {"ppo": (1, 1)}
    assert len(json.loads(rlx("status", ".", "algo=slow", "json=true").out)) == 2
    assert list(load_episodes(tmp_path).algo) == ["ppo", "slow", "slow"]


def test_a_subclass_is_labelled_by_its_class_name(rlx, tmp_path):
    rlx_run(tmp_path / "0", [1])
    rlx_run(tmp_path / "1", [2], tuned={"_target_": "m.Own"}, overrides=["algo._target_=m.Own"])
    assert list(groups_of(rlx)) == ["Own", "ppo"]


def test_a_value_from_a_file_separates_runs_and_a_missing_key_has_its_default(rlx, tmp_path):
    for seed, env in enumerate([{"adapt": False}, {"adapt": True}, {}]):
        rlx_run(tmp_path / str(seed), [1], seed=seed, settings={"env": env | {"family": "gym"}})
    assert groups_of(rlx) == {"env.adapt=false": (1, 1), "env.adapt=true": (2, 2)}


def test_a_secret_stored_by_an_old_run_is_hidden_and_separates_no_runs(rlx, tmp_path):
    for seed in 0, 1:
        word, kwargs = f"env.kwargs.password=swordfish{seed}", {"password": f"swordfish{seed}"}
        typed = {"overrides": [word], "command": f"rlx train {word}"}
        rlx_run(tmp_path / str(seed), [1], seed=seed, settings={"env": {"kwargs": kwargs}}, **typed)
    assert groups_of(rlx) == {"ppo": (2, 2)}
    for command in "report . format=json", "status . json=true", "status 0", "status . password=x":
        said = rlx(*command.split())
        assert "password" in said.out + said.err and "swordfish" not in said.out + said.err


def test_values_that_are_made_from_the_seed_are_one_setting(rlx, tmp_path):
    for seed in 0, 1:
        keys = {"env": {"kwargs": {"map": seed}}, "from_seed": {"env.kwargs.map": "${seed}"}}
        rlx_run(tmp_path / str(seed), [1], seed=seed, settings=keys)
    old = rlx_run(tmp_path / "old", [1], seed=2, settings={"env": {"kwargs": {"map": 2}}}, format=1)
    write(old.path / ".hydra/config.yaml", "seed: 2\nenv:\n  kwargs:\n    map: ${seed}\n")
    assert groups_of(rlx) == {"ppo": (3, 3)}


@pytest.mark.parametrize(("given", "sizes"), [([0, 1], [2]), ([0, 0], [2]), ([5, 6], [1, 1])])
def test_a_factory_may_be_given_the_runs_seed(rlx, tmp_path, given, sizes):
    for seed, value in enumerate(given):
        rlx_run(tmp_path / str(seed), [1], seed=seed, python_code={"code.env.seed": value})
    assert [runs for runs, _ in groups_of(rlx).values()] == sizes


def test_by_says_when_it_pools_different_experiments(rlx, tmp_path):
    for seed in 0, 1:
        rlx_run(tmp_path / str(seed), [1], seed=seed, tuned={"gamma": seed})
    assert "ppo: by= pools 2 different experiments" in rlx("report", ".", "by=algo").out


def test_a_step_limit_separates_runs_only_if_it_has_cut_an_episode(rlx, tmp_path):
    for seed, (limit, capped) in enumerate([(10_000, 0), ("auto", 0), (10, 3), (10, 0)]):
        keys = {"eval": {"max_steps": limit, "every": 100 * seed}}
        evaluated(rlx_run(tmp_path / str(seed), [1], seed=seed, settings=keys), 100, 1, capped)
    assert groups_of(rlx) == {"eval.max_steps=10": (2, 2), "eval.max_steps=10000 or auto": (2, 2)}


def test_a_step_limit_that_cut_nothing_is_not_in_the_label(rlx, tmp_path):
    for gamma, limit in (0.5, 10_000), (0.9, "auto"):
        keys = {"eval": {"max_steps": limit}, "algo": {"gamma": gamma}}
        rlx_run(tmp_path / str(gamma), [1], settings=keys)
    assert list(groups_of(rlx)) == ["gamma=0.5", "gamma=0.9"]


def test_a_cut_evaluation_is_flagged_wherever_it_is_shown(rlx, tmp_path):
    for env_id in "A-v0", "B-v0":
        for seed in 0, 1:
            run = rlx_run(tmp_path / f"{env_id}{seed}", [0, 0, 9, 9], env_id=env_id, seed=seed)
            evaluated(run, 400, 10 + seed, capped=3 * (env_id == "A-v0"))
    for form in "text", "markdown", "latex":
        text = rlx("report", ".", "score=eval", f"format={form}").out
        assert (text.count("0.707 (cut)"), text.count("ppo (cut)")) == (1, 1)
    rows = csv.DictReader(io.StringIO(rlx("report", ".", "format=csv", "score=eval").out))
    assert [row["eval_capped"] for row in rows] == ["6", "0", "6"]
    assert (
        "3 episodes cut"
        in report_of(rlx)["environments"][0]["groups"][0]["runs"][0]["flags"]["capped"]
    )
    assert "10.00 (cut)" in rlx("status", ".").out
    rows = json.loads(rlx("status", ".", "json=true").out)
    assert [row["evaluation_capped"] for row in rows] == [3, 3, 0, 0]
    for words in ["y=eval"], ["eval=true"], ["y=eval", "x=seed"], []:
        text = rlx("plot", ".", "env=A-v0", "terminal=true", *words).out
        assert ("cut at eval.max_steps" in text) == bool(words)
    rlx("plot", "A-v00", "y=eval", "csv=e.csv", "terminal=true")
    assert csv_rows(tmp_path / "e.csv")[0]["capped"] == "3"
    rlx("report", ".", "score=eval", "out=f.svg", "figure=profile")
    assert "ppo (cut at eval.max_steps)" in svg_texts(tmp_path / "f.svg")


def test_a_search_flags_its_cut_scores_and_an_edit_of_its_source(rlx, tmp_path):
    for folder, score, capped in ("0", 7, 2), ("1", 5, 0), ("ours", 6, 1), ("theirs", 4, 0):
        run = rlx_run(tmp_path / folder, [1], sources={"maze": str(score > 4), "walls": "0"})
        evaluated(run, 100, score, capped)
    search = SearchRecord(
        fixed=[],
        config={"algo": {"name": "ppo"}, "env": {"name": "toy"}},
        space={},
        rungs=[100],
        tune=TuneConfig(finalists=1, seeds=1),
        trials=[
            Trial(params={"x": x}, folder=name, scores=[Score(100, x, x)])
            for name, x in (("0", 7), ("1", 5))
        ],
        winner="0",
        fresh=[
            SeedRun(trial=trial, seed=1, folder=folder, scores=[Score(100, x, x)])
            for trial, folder, x in (("0", "ours", 6), (None, "theirs", 4))
        ],
    )
    record = SweepRecord(command="", working_dir="", parallel=1, jobs=[], search=search)
    write_sweep(SweepFolder(tmp_path), record)
    text = rlx("report", ".").out
    assert [text.count(f"{score} (cut)") for score in (7, 6, 5, 4)] == [3, 1, 0, 0]
    assert text.count("The source of maze was edited during the search") == 1


@pytest.mark.parametrize("noise", [0, 1])
def test_an_environment_in_which_no_run_improves_gives_no_scale(rlx, tmp_path, noise):
    rng = np.random.default_rng(0)
    for algo, gain in ("ppo", 10), ("a2c", 5):
        for seed in range(3):
            learning = rng.normal(size=200) + np.linspace(0, gain, 200)
            for env_id, returns in ("Up-v0", learning), ("Flat-v0", rng.normal(-200, noise, 200)):
                rlx_run(
                    tmp_path / f"{env_id}{algo}{seed}", returns, env_id=env_id, algo=algo, seed=seed
                )
    overall = report_of(rlx)["aggregate"]
    assert [scale["environment"] for scale in overall["references"]] == ["Up-v0"]
    assert overall["notes"][0].startswith("Flat-v0 is left out")
    (tmp_path / "scales.csv").write_text("Flat-v0,-200,-100\nUp-v0,0,10\n")
    assert len(report_of(rlx, "reference=scales.csv")["aggregate"]["references"]) == 2


def test_each_environment_gets_a_note_if_none_has_a_scale(rlx, tmp_path):
    for at, env_id in enumerate(["A-v0", "B-v0"] * 2):
        rlx_run(tmp_path / str(at), [at] * 4, env_id=env_id, seed=at)
    found = report_of(rlx)
    assert found["aggregate"] is None
    assert all("no run improves" in section["notes"][-1] for section in found["environments"])
