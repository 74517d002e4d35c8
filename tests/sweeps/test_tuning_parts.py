"""Halving, spaces, the verdict and the importances, without any training."""

import random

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
from rlx.runs.sweep import FreshRun, Score, SearchRecord, Trial
from rlx.sweeps.planning import plan_job
from rlx.sweeps.search_schedule import next_promotion, rung_steps
from rlx.sweeps.search_space import distribution, rounded, sample_trial, space_overrides

pytest.importorskip("optuna")
SEEDED = {"derandomize": True, "deadline": None, "database": None}


def new_search(rungs=(10, 30, 90), space=None, **tune):
    config = {"seed": 0, "algo": {"name": "ppo"}, "env": {"name": "toy"}}
    tune = TuneConfig(**tune)
    return SearchRecord(fixed=[], config=config, space=space or {}, rungs=list(rungs), tune=tune)


def simulate(search, trials, parallel, ask, score, rng):
    """Run a search whose trials end in a random order. `score` returns None for a failure."""
    running = []
    while True:
        while len(running) < parallel:
            if trial := next_promotion(search, len(search.trials) >= trials):
                trial.rung += 1
            elif len(search.trials) < trials:
                search.trials.append(trial := ask())
                trial.folder = str(len(search.trials) - 1)
            else:
                break
            running.append(trial)
        if not running:
            return search
        trial = running.pop(rng.randrange(len(running)))
        if (value := score(trial)) is None:
            trial.failure = "it broke"
        else:
            trial.scores.append(Score(search.rungs[trial.rung], value, value))


@settings(max_examples=60, **SEEDED)
@given(st.integers(1, 60), st.integers(1, 8), st.integers(1, 4), st.integers(0, 999))
def test_halving_brings_the_best_trials_that_do_not_fail_to_the_end(trials, parallel, kept, seed):
    rng = random.Random(seed)
    search = simulate(
        new_search(finalists=kept),
        trials,
        parallel,
        lambda: Trial(params={"quality": rng.random(), "fails_at": rng.randrange(10)}),
        lambda trial: None if trial.params["fails_at"] == trial.rung else trial.params["quality"],
        rng,
    )
    succeeded = [trial for trial in search.trials if trial.params["fails_at"] > 2]
    succeeded.sort(key=lambda trial: -trial.params["quality"])
    assert search.finalists() == succeeded[:kept]
    assert not any(trial.is_pending for trial in search.trials)


def test_one_trial_in_three_goes_on_from_each_rung():
    worse_and_worse = (Trial(params={"x": 1.5**at}) for at in range(81))
    search = simulate(new_search(), 81, 1, worse_and_worse.__next__, closeness, random.Random(0))
    assert [trial.scores[-1].step for trial in search.trials] == [90] * 9 + [30] * 18 + [10] * 54
    assert rung_steps(100, 3, 3) == [12, 34, 100] and rung_steps(2, 3, 3) == [1, 2]


def late_learner(trial):
    """Score like DQN on CartPole: by chance at first, and by the settings only at the end."""
    return trial.params["final"] if trial.rung == 2 else trial.params["early"]


@pytest.mark.parametrize("early", [[9.0, 9.2, 9.7], [-200.0] * 3], ids=["nearly", "exactly"])
def test_trials_that_a_rung_cannot_tell_apart_all_go_on(early):
    finals = [50, 40, 60, 30, 45, 20, 200, 35, 55]
    trials = (
        Trial(params={"early": e, "final": f}) for e, f in zip(early * 3, finals, strict=True)
    )
    search = simulate(
        new_search(finalists=1), 9, 1, trials.__next__, late_learner, random.Random(0)
    )
    assert [trial.scores[-1].value for trial in search.trials] == finals


@pytest.mark.parametrize(("elapsed", "promoted"), [(59, "1"), (60, None)])
def test_trials_close_to_the_cutoff_go_on_only_while_there_is_time(elapsed, promoted):
    search = new_search(rungs=[10, 30], minutes=1, finalists=1)
    search.trials = [Trial(params={}, folder=name, scores=[Score(10, 0, 0)]) for name in "012"]
    search.trials[0].rung, search.elapsed = 1, elapsed
    trial = next_promotion(search, is_closed=False)
    assert (trial and trial.folder) == promoted


@pytest.mark.parametrize(("second", "promoted"), [(-11, "1"), (-30, None)])
def test_where_no_trial_succeeds_yet_the_return_tells_them_apart(second, promoted):
    search = new_search(rungs=[10, 30], score="success")
    for name, value in zip("012", (-10, second, -1e9), strict=True):
        search.trials.append(Trial(params={}, folder=name, scores=[Score(10, 0, value)]))
    search.trials[0].rung = 1
    search.trials[0].scores.append(Score(30, 1, 20))
    trial = next_promotion(search, is_closed=False)
    assert (trial and trial.folder) == promoted


def closeness(trial):
    return -abs(trial.params["x"] - 0.7)


def test_the_sampler_learns_from_paused_trials_and_the_report_finds_what_mattered(tmp_path):
    space = {"idle": "interval(0,1)", "x": "interval(0,1)", "++shape": "[1,2],'a b',null"}
    search = new_search(space=space)
    simulate(search, 36, 1, lambda: sample_trial(search), closeness, random.Random(0))
    misses = [-closeness(trial) for trial in search.trials]
    assert sum(misses[-10:]) < sum(misses[:10]) / 2
    summary = summarise_search(SweepFolder(tmp_path), search)
    assert summary.importances[0].key == "x" and summary.importances[0].share > 0.5
    assert summary.trials[0].score == summary.progress[-1].score == -min(misses)


@pytest.mark.parametrize(
    ("defaults", "finalists", "winner", "beats", "words"),
    [
        ([1, 2, 3, 4, 5], [[6, 7, 8, 9, 10], [1] * 5, [1] * 5], "0", True, "(p = 0.024)"),
        # The search's own favourite was a lucky seed.
        ([1, 2, 3, 4, 5], [[1] * 5, [6, 7, 8, 9, 10]], "1", True, "8 against 3 on 5 fresh"),
        # This would be significant for one finalist, and is not for the best of three.
        ([1, 2, 3, 4, 7.5], [[6, 7, 8, 9, 10]], "0", True, "(p = 0.032)"),
        ([1, 2, 3, 4, 7.5], [[6, 7, 8, 9, 10], [1] * 5, [1] * 5], "0", None, "tune.seeds=10"),
        ([6, 7, 8, 9, 10], [[1, 2, 3, 4, 5]], "0", False, "is worse than the defaults"),
        ([5] * 5, [[5] * 5], "0", None, "Cannot tell"),
        ([1, 2, 3, 4, 5], [[9, 9, 9, None, None], [6, 7, 8, 9, 8]], "1", True, "2 failed"),
        ([1, 2, 3, 4, 5], [[9, 9, 9, None, None]], "0", None, "worse than any score"),
        ([], [[], []], "0", None, "may be luck"),
    ],
)
def test_the_verdict(tmp_path, defaults, finalists, winner, beats, words):
    search = new_search(rungs=[90])
    for at in range(len(finalists)):
        search.trials.append(Trial(params={"x": at}, folder=str(at), scores=[Score(90, -at, -at)]))
    for trial, values in (None, defaults), *((str(at), each) for at, each in enumerate(finalists)):
        for seed, value in enumerate(values):
            outcome = {"scores": [Score(90, value, value)]} if value else {"failure": "diverged"}
            search.fresh.append(FreshRun(trial=trial, seed=seed, folder="", **outcome))
    finals = compare_finalists(SweepFolder(tmp_path), search)
    assert (finals.winner, finals.beats_defaults) == (winner, beats)
    assert words in finals.verdict


@pytest.mark.long
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_value_of_a_shipped_space_is_valid_and_sb3_takes_both_ends(algo, tmp_path):
    from rlx.config.schema import parse_config
    from rlx.training.preflight import trial_model

    env = "cartpole" if "Discrete" in ALGORITHMS[algo].actions else "pendulum"
    resolver = Resolver()
    choices = [resolver.choices(word) for word in space_overrides(["shipped"], algo)]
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
    assert space_overrides([str(tmp_path / "mine.yaml")], "ppo") == [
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
        space_overrides([str(tmp_path / "mine.yaml")], "ppo")


@pytest.mark.parametrize(
    ("values", "sampled", "kept"),
    [
        ("tag(log,interval(1e-5,1))", 0.000123456, 0.000123),
        ("interval(0.999,0.9999)", 0.99951234, 0.999512),
        ("interval(0.12345,0.9)", 0.12346, 0.12345),
    ],
)
def test_a_sampled_number_keeps_the_digits_that_matter(values, sampled, kept):
    assert rounded(sampled, distribution("key", values)) == kept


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
