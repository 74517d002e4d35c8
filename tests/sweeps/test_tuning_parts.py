"""Spaces, budgets, the verdict and the importances, without any training."""

import collections

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlx.analysis.report.finalists import compare_finalists
from rlx.analysis.report.search import summarise_search
from rlx.config.algorithms import ALGORITHMS
from rlx.config.resolver import Resolver
from rlx.config.sweeps import TuneConfig
from rlx.config.words import as_word, parse_value
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder
from rlx.runs.sweep import Score, SearchRecord, SeedRun, Trial
from rlx.sweeps.planning import plan_job
from rlx.sweeps.search_budget import describe_budget, plan_within_budget, rung_steps
from rlx.sweeps.search_space import Space, dimension, space_overrides

SEEDED = {"derandomize": True, "deadline": None, "database": None}


def new_search(rungs=(50, 100), space=None, **tune):
    config = {"seed": 0, "algo": {"name": "ppo"}, "env": {"name": "toy"}}
    tune = TuneConfig(**tune)
    return SearchRecord(fixed=[], config=config, space=space or {}, rungs=list(rungs), tune=tune)


def test_the_rungs():
    assert rung_steps(100, 3, 3) == [12, 34, 100] and rung_steps(2, 3, 3) == [1, 2]


@pytest.mark.parametrize(
    ("tune", "plan", "cost"),
    [
        (
            {"runs": 50},
            "42 trials to 50 steps; then the best 1 in 2 on to 100; then up to 8 runs on further "
            "seeds, to choose the winner; then the winner and the defaults on 5 fresh seeds",
            "at most 5,000 steps, which is 50 full runs",
        ),
        ({"runs": 10}, "6 trials to 50 steps", "at most 1,000 steps"),
        (
            {"trials": 8, "seeds": 0},
            "8 trials to 50 steps; then the best 1 in 2 on to 100.",
            "about 600",
        ),
        ({"minutes": 30}, "Plan: trials to 50 steps", "Cost: at most 30 minutes."),
    ],
)
def test_the_plan_and_its_cost(tune, plan, cost):
    search = new_search(**tune)
    search.config = plan_job(Resolver(), ["env=cartpole"], 0).config
    lines = describe_budget(search, n_settings=1000)
    assert plan in lines[0] and cost in lines[1]


def test_a_long_rollout_gets_no_more_steps_than_a_short_one():
    def total(n_steps):
        words = ["env=cartpole", "recipe=zoo", "n_envs=2", "total_timesteps=1000"]
        job = plan_within_budget(
            lambda each: plan_job(Resolver(), each, 0), [*words, f"algo.n_steps={n_steps}"]
        )
        assert job.overrides.count(f"total_timesteps={job.config['total_timesteps']}") == 1
        return job.config["total_timesteps"]

    assert [total(10), total(128)] == [1000, 768]


def test_the_report_finds_what_mattered(tmp_path):
    pytest.importorskip("optuna")
    search = new_search(
        space={"idle": "interval(0,1)", "x": "interval(0,1)", "++shape": "[1,2],'a b',null"}
    )
    for number, params in enumerate(Space(search.space).spread(32, seed=0)):
        score = Score(100, value := -abs(params["x"] - 0.7), value)
        search.trials.append(Trial(params=params, folder=str(number), rung=1, scores=[score] * 2))
    summary = summarise_search(SweepFolder(tmp_path), search)
    assert summary.importances[0].key == "x" and summary.importances[0].share > 0.5
    assert summary.trials[0].score == summary.progress[-1].score > -0.02


def verdict(folder, defaults, *trials, **tune):
    """The first trial is the winner. A run is a return, a success rate with its return, or None."""
    search = new_search(rungs=[90], **tune)
    search.winner = "0"
    for at in range(len(trials)):
        search.trials.append(Trial(params={"x": at}, folder=str(at), scores=[Score(90, -at, -at)]))
    for trial, values in (None, defaults), *((str(at), each) for at, each in enumerate(trials)):
        for seed, value in enumerate(values):
            pair = value if isinstance(value, tuple) else (value, value)
            outcome = {"scores": [Score(90, *pair)]} if value else {"failure": "diverged"}
            search.fresh.append(SeedRun(trial=trial, seed=seed, folder="", **outcome))
    return compare_finalists(SweepFolder(folder), search)


@pytest.mark.parametrize(
    ("defaults", "trials", "beats", "words"),
    [
        ([1, 2, 3, 4, 5], [[6, 7, 8, 9, 10]], True, "8 against 3 on 5 fresh seeds (p = 0.0079)"),
        # The fresh seeds choose nothing, however much they favour an earlier winner.
        ([1, 2, 3, 4, 5], [[3] * 5, [6, 7, 8, 9, 10]], None, "whether trial 0 beats"),
        # This would be significant for one winner, and is not for the third that was tested.
        ([1, 2, 3, 4, 7.5], [[6, 7, 8, 9, 10]], True, "(p = 0.032)"),
        ([1, 2, 3, 4, 7.5], [[6, 7, 8, 9, 10], [1] * 5, [1] * 5], None, "tune.seeds=10"),
        ([6, 7, 8, 9, 10], [[1, 2, 3, 4, 5]], False, "is worse than the defaults"),
        ([5] * 5, [[5] * 5], None, "Cannot tell"),
        ([1, 2, 3, 4, 5], [[9, 9, 9, None, None]], None, "2 failed: such a run counts as worse"),
        ([], [[]], None, "may be luck"),
    ],
)
def test_the_verdict(tmp_path, defaults, trials, beats, words):
    finals = verdict(tmp_path, defaults, *trials)
    assert (finals.winner, finals.beats_defaults) == ("0", beats)
    assert words in finals.verdict


def test_the_return_settles_a_verdict_between_equal_success_rates(tmp_path):
    slow, quick = ([(1.0, first + seed) for seed in range(5)] for first in (-50, -20))
    finals = verdict(tmp_path, slow, quick, score="success")
    assert finals.beats_defaults is True
    assert "100% with a return of -18.0 against 100% with a return of -48.0" in finals.verdict
    unreliable = [(0.9, value) for _, value in quick]
    assert verdict(tmp_path, slow, unreliable, score="success").beats_defaults is False


def shipped_space(*words):
    config = plan_job(Resolver(), list(words), 0).config
    return config, dict(word.split("=", 1) for word in space_overrides(["shipped"], config))


def test_the_shipped_space_is_centred_on_the_recipe():
    config, space = shipped_space("env=cartpole", "algo=ppo", "recipe=zoo")
    assert space["algo.learning_rate"] == "lin_0.0002,lin_0.0005,lin_0.001,lin_0.002,lin_0.005"
    assert space["algo.gamma"] == "0.8,0.9,0.98,0.99,0.997"
    assert space["algo.ent_coef"] == "0.0,0.001,0.003,0.01,0.03"
    assert Space(space).find(config)["algo.n_steps"] == config["algo"]["n_steps"]
    assert Space(space | {"algo.gamma": "interval(0.5,0.9)"}).find(config) is None
    _, space = shipped_space("env=pendulum", "algo=sac", "algo.learning_rate=mine.schedule")
    assert "algo.learning_rate" not in space and space["algo.ent_coef"].endswith("auto_0.3,auto")


def test_settings_are_spread_evenly_and_never_repeat():
    space = Space({"a": "int(interval(1,4))", "b": "x,y", "c": "range(0.1,0.3,0.1)"})
    settings = space.spread(256, seed=0)
    assert len(settings) == 4 * 2 * 3 and {each["c"] for each in settings} == {0.1, 0.2, 0.3}
    assert collections.Counter(each["a"] for each in settings[:4]) == {1: 1, 2: 1, 3: 1, 4: 1}
    wide = Space({"a": "interval(0,1)", "b": "interval(0,1)"})
    assert wide.spread(512, seed=3)[:256] == wide.spread(256, seed=3)


@pytest.mark.long
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_value_of_a_shipped_space_is_valid_and_sb3_takes_both_ends(algo, tmp_path):
    from rlx.config.schema import parse_config
    from rlx.training.preflight import trial_model

    env = "cartpole" if "Discrete" in ALGORITHMS[algo].actions else "pendulum"
    resolver = Resolver()
    _, space = shipped_space(f"env={env}", f"algo={algo}")
    choices = [resolver.choices(f"{key}={values}") for key, values in space.items()]
    assert len(choices) >= 5
    for index in range(max(map(len, choices))):
        words = [values[min(index, len(values) - 1)] for values in choices]
        config = parse_config(plan_job(resolver, [f"env={env}", f"algo={algo}", *words], 0).config)
        if not ALGORITHMS[algo].masked:
            assert trial_model(config, on_this_machine=True).learning_rate


SPACE = """\
algo:
  learning_rate: [1e-4, 1.0e-3]  # taux d'apprentissage, à essayer
  policy_kwargs.net_arch: [[8], {pi: [4], vf: [4]}]
algo.gamma: interval(0.9, 1)
n_envs: 4
env.kwargs.mode: [a b, "3", null]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_space_file_reads_as_people_write_it(tmp_path, encoding):
    (tmp_path / "mine.yaml").write_text(SPACE, encoding, newline="\r\n")
    assert space_overrides([str(tmp_path / "mine.yaml")], None) == [
        "algo.learning_rate=0.0001,0.001",
        "++algo.policy_kwargs.net_arch=[8],{pi:[4],vf:[4]}",
        "algo.gamma=interval(0.9, 1)",
        "n_envs=4",
        "++env.kwargs.mode='a b','3',null",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no keys"),
        ("n_envs: [1, 2]\nn_envs: [3]", "duplicate key"),
        ("n_envs: []", "empty list"),
        ("hydra: {sweeper: {}}", "write \\+search=mine"),
    ],
)
def test_a_space_file_that_is_wrong_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        space_overrides([str(tmp_path / "mine.yaml")], None)


@pytest.mark.parametrize(
    ("values", "quantile", "kept"),
    [
        ("tag(log,interval(1e-5,1))", 0.21831, 0.000123),
        ("interval(0.999,0.9999)", 0.569267, 0.999512),
        ("interval(0.12345,0.9)", 1e-5, 0.12345),
        ("tag(log,int(interval(10,999)))", 0.9999, 999),
    ],
)
def test_a_sampled_number_keeps_the_digits_that_matter(values, quantile, kept):
    assert dimension("key", values).at(quantile) == kept


texts = st.text("ab 1.,'\"\\=[é-", max_size=6) | st.sampled_from(["null", "True", "1e3", "inf"])
plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts


@settings(max_examples=80, **SEEDED)
@given(
    st.recursive(
        plain, lambda inner: st.lists(inner) | st.dictionaries(st.just("k"), inner), max_leaves=5
    )
)
def test_a_value_survives_being_written_as_a_word(value):
    assert repr(parse_value("key", as_word(value))) == repr(value)
