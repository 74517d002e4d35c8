"""Whole searches. On the toy environment a trial's score is its `length`."""

import json
import re
import shlex
import signal
import sqlite3
import zipfile
from pathlib import Path

import pytest
from commands import (
    TESTS,
    advice,
    all_end,
    assert_same_run,
    callback,
    contents,
    has_episodes,
    heartbeats,
    odd,
    record,
    toy,
)

optuna = pytest.importorskip("optuna")
pytestmark = pytest.mark.long

HERE = "hydra.sweep.dir=search"
BRIEF = "eval.episodes=1", "hardware.vec=inline", "algo=a2c"
NO_FINALS = "tune.finalists=1", "tune.seeds=0"


@pytest.fixture
def search(tmp_path):
    return tmp_path / "search"


def ledger(search):
    return json.loads((search / "sweep.json").read_text())["search"]


def pasted(command):
    return shlex.split(command.stdout.splitlines()[-1])[1:]


def test_a_search_outlives_its_failures_and_proves_its_winner(start, search, tmp_path):
    (tmp_path / "space.yaml").write_text("env.kwargs.length: int(interval(11, 20))\n")
    space = "tune.space=space.yaml", "env.kwargs.fault=null,raise,segfault", "env.kwargs.at=25"
    budget = "total_timesteps=270", "tune.trials=7", "tune.finalists=1", "tune.seeds=4"
    command = start("tune", *toy(), *BRIEF, *space, *budget, "parallel=2", HERE).wait()
    trials = ledger(search)["trials"]
    sound = [each for each in trials if each["params"]["++env.kwargs.fault"] == "null"]
    failures = {each["failure"].rpartition(": ")[2] for each in trials if each["failure"]}
    assert failures == {"was killed by SIGSEGV", "the toy broke"}
    best = max(each["params"]["++env.kwargs.length"] for each in sound)
    assert f"beats the defaults: {best}.0 against 10.0 on 4 fresh seeds" in command.stdout
    assert f"++env.kwargs.length={best}" in pasted(command)
    assert sorted(path.name for path in search.glob("seeds/defaults/*")) == list("1234")

    report = start("report", "search", "out=page.html").wait().stdout
    assert re.search(rf"\nTrial .*\n\d +finished +270 +{best}.0 +{best} +null\n", report)
    assert "trials failed: " in report or "trial failed: " in report
    assert "beats the defaults" in (tmp_path / "page.html").read_text()
    found = json.loads(start("report", "search", "format=json").wait().stdout)
    assert found["score"] == "eval" and found["searches"][0]["finals"]["beats_defaults"] is True


@pytest.mark.parametrize(
    "words",
    [
        ["env=Acrobot-v1", "algo=ppo", "n_envs=2", "algo.n_steps=32", "algo.clip_range=lin_0.3"],
        ["env=cartpole", "algo=dqn", "algo.learning_starts=50", "algo.train_freq=16"],
        ["env=cartpole", "algo=a2c", "hardware.ranks=2", "parallel=1"],
        [
            *toy("SavedLevels"),
            "algo=a2c",
            *callback("Curriculum"),
            "algo._target_=user_code.OwnLearn",
        ],
    ],
    ids=["ppo", "dqn", "two ranks", "users' code"],
)
def test_a_trial_that_was_paused_twice_equals_the_run_alone(start, search, tmp_path, words):
    space = "tune.space=[]", "algo.learning_rate=lin_0.001,cos_0.002", "tune.trials=1"
    budget = "total_timesteps=1080", "eval.episodes=1", "eval.max_steps=50"
    fewer = ["algo.gradient_steps=2"] * ("algo=dqn" in words)
    command = start("tune", *words, *fewer, *space, *budget, *NO_FINALS, HERE).wait()
    assert [each["kind"] for each in record(search / "0")["incidents"]] == ["resume"] * 2
    start(*pasted(command), "hydra.run.dir=alone").wait()
    assert_same_run(search / "0", tmp_path / "alone")
    assert record(search / "0")["evaluation"] == record(tmp_path / "alone")["evaluation"]
    by_file = shlex.split((search / "best.yaml").read_text().splitlines()[0])[2:]
    shown = [start(*each, "--cfg", "job").wait().stdout for each in (by_file, pasted(command))]
    assert shown[0] == shown[1]


def test_a_search_that_is_stopped_and_killed_ends_as_one_that_was_not(start, search, tmp_path):
    (tmp_path / "conf/env").mkdir(parents=True)
    mine = "defaults: [gym, _self_]\nid: faulty:Reach-v0\nkwargs: {pay: %s}\n"
    (tmp_path / "conf/env/mine.yaml").write_text(mine % 1)
    words = "--config-dir", "conf", "env=mine", *BRIEF, "total_timesteps=1800", "parallel=1"
    words += "tune.trials=4", "tune.rungs=2", "tune.finalists=1", "tune.seeds=1"
    whole = start("tune", *words, "hydra.sweep.dir=whole").wait()

    command = start("tune", *words, HERE).until(lambda: has_episodes(search / "1"))
    command.signal_group(signal.SIGINT).wait(130)
    (tmp_path / "conf/env/mine.yaml").write_text(mine % 5)
    command = start(*advice(command.stdout)).until(lambda: has_episodes(search / "3"))
    children = command.descendants()
    command.signal(signal.SIGKILL).wait(-9)
    assert all_end(children)
    assert "env.kwargs.pay has changed since the search began" in command.stderr
    command = start("resume", "search")
    run = search / "seeds/defaults/1"
    command.until(lambda: has_episodes(run) and heartbeats(run))
    next(p for p in command.descendants() if p.pid == heartbeats(run)[0].pid).kill()
    command.wait()

    assert "Seed 1 of the defaults was cut short, and goes on" in command.stderr
    for part in "trials", "fresh":
        assert ledger(search)[part] == ledger(tmp_path / "whole")[part]
    assert command.stdout.splitlines()[:3] == whole.stdout.splitlines()[:3]
    assert "++env.kwargs.pay=1" in pasted(command)
    assert "cannot change in a search" in start("resume", "search", "algo.gamma=1").wait(2).stderr
    before = contents(search / "0")
    assert "on 2 fresh seeds" in start("resume", "search", "tune.seeds=2").wait().stdout
    assert contents(search / "0") == before


def test_a_search_by_minutes_and_success_rate(start, search):
    keys = "tune.score=success", "tune.minutes=0.001", "tune.rungs=1", "parallel=1", *NO_FINALS
    words = *odd("Success"), "algo=a2c", "total_timesteps=50", "eval.episodes=8"
    command = start("tune", *words, *keys, "env.info_keys=[is_success]", HERE).wait()
    assert [each["scores"][0]["value"] for each in ledger(search)["trials"]] == [0.25]
    assert re.search(r"trial 0 +25%", command.stdout)


def test_a_simulator_with_one_copy_to_a_machine_is_scored_at_each_rung(start, search):
    words = *odd("Costly", limit="machine"), "algo=a2c", "total_timesteps=60", "eval.episodes=1"
    keys = "tune.space=[]", "algo.gamma=0.5,0.9", "tune.trials=1", "tune.rungs=2", *NO_FINALS
    start("tune", *words, *keys, "parallel=1", HERE).wait()
    assert [each["step"] for each in ledger(search)["trials"][0]["scores"]] == [20, 60]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune.trails=5", "Did you mean tune.trials?"),
        ("tune.space=[]", "There is nothing to tune"),
        ("tune.space=nowhere.yaml", "Cannot read tune.space=nowhere.yaml"),
        ("algo=a2c,ppo", "algo must be the same in all trials"),
        ("algo.gamma=interval(0.9,1.5)", "algo.gamma=1.5 is not valid"),
        ("algo.ent_coef=tag(log,interval(0,1))", "on a log scale it must be above 0"),
        ("eval.episodes=0", "Raise eval.episodes"),
        ("stop.patience=2 eval.every=1000", "tune.rungs=1"),
        ("hydra/launcher=submitit_slurm", "write hardware=slurm"),
        ("tune.score=success", "needs is_success"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_it_starts(start, tmp_path, words, message):
    assert message in start("tune", *words.split()).wait(2).stderr
    assert list(tmp_path.iterdir()) == []


def study_of(folder, name):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{folder}/tuning.db")


def test_a_study_of_format_1_keeps_its_trials_and_takes_more(start, tmp_path):
    zipfile.ZipFile(Path(__file__).with_name("format-1-search.zip")).extractall(tmp_path)
    old = (tmp_path / "tuning.db").read_bytes()
    with sqlite3.connect(tmp_path / "tuning.db") as database:
        assert database.execute("select library_version from version_info").fetchone() == (
            "2.10.1",
        )
    report = start("report", "search").wait().stdout
    assert re.findall(r"\n(\d) +finished +512 +([\d.]+) +(\S+)", report) == [
        ("0", "120.5", "0.000108"),
        ("2", "100.5", "2.23e-05"),
        ("1", "99.5", "0.000216"),
    ]

    words = "+search=ppo", "env=cartpole", "total_timesteps=500", "eval.episodes=2"
    more = "hydra.sweeper.n_trials=1", "eval.max_steps=5", "hydra.sweep.dir=more"
    command = start("train", "-m", *words, *more).wait()
    trials = study_of(tmp_path, "cartpole-ppo").trials
    assert [each.value for each in trials] == [120.5, 99.5, 100.5, 5.0]
    assert trials[1].params["algo.gamma"] == 0.995
    assert [each.read_bytes() for each in tmp_path.glob("tuning.db.before-*")] == [old]
    assert "best evaluation is 120.50" in command.stdout
    assert "best_value: 120.5" in (tmp_path / "more/optimization_results.yaml").read_text()
    start(
        *[word for word in pasted(command) if "max_steps" not in word], "hydra.run.dir=best"
    ).wait()
    rate = record(tmp_path / "best")["config"]["algo"]["learning_rate"]
    assert rate == trials[0].params["algo.learning_rate"]

    refused = start("train", "-m", *words, "algo.gamma=0.5,0.6").wait(2)
    assert "differs from this search in the values of algo.gamma" in refused.stderr


USERS_SEARCH = """\
# @package _global_
defaults:
  - override /algo: a2c
  - override /hydra/sweeper: optuna
  - override /hydra/sweeper/sampler: grid
hydra:
  sweeper:
    storage: sqlite:///tuning.db
    study_name: mine
    params:
      +env.kwargs.length: range(4, 8, 2)
      +env.kwargs.fault: null, raise
"""


def test_a_users_search_file_survives_failed_trials_and_a_stop(start, search, tmp_path):
    (tmp_path / "conf/search").mkdir(parents=True)
    (tmp_path / "conf/search/mine.yaml").write_text(USERS_SEARCH)
    words = "--config-dir", "conf", "+search=mine", *toy(at=25, delay=0.01), *BRIEF[:2]
    words += ("hardware.max_restarts=0",)  # The stop would start a count of restarts anew.
    command = start("train", "-m", *words, "total_timesteps=100", HERE)
    command.until(lambda: has_episodes(search / "1")).signal(signal.SIGTERM).wait(143)
    command = start(*advice(command.stdout)).wait()
    trials = study_of(tmp_path, "mine").trials
    assert sorted((t.state.name, t.value or 0) for t in trials) == [
        *(("COMPLETE", 4), ("COMPLETE", 6), ("FAIL", 0), ("FAIL", 0))
    ]
    start(*pasted(command), "hydra.run.dir=best").wait()
    assert record(tmp_path / "best")["evaluation"] == 6


def test_a_search_runs_under_a_launcher_of_hydras(start, tmp_path):
    words = "hydra/sweeper=optuna", "hydra/launcher=submitit_local", "hydra.sweeper.n_trials=2"
    space = "env.kwargs.length=4,6", "hydra/sweeper/sampler=grid", "total_timesteps=20"
    command = start("train", "-m", *toy(), *BRIEF, *words, *space, HERE, PYTHONPATH=str(TESTS))
    assert "best evaluation is 6.00" in command.wait().stdout


@pytest.mark.parametrize("sampler", ["tpe", "motpe", "random", "cmaes", "nsgaii"])
def test_each_sampler_of_hydras_plugin_proposes_settings(tmp_path, monkeypatch, sampler):
    from rlx.config.composition import composing
    from rlx.config.hydra_command import HydraCommand
    from rlx.runs.folder import SweepFolder
    from rlx.runs.search import Score
    from rlx.sweeps.tuning.plans import plan_sweepers_search
    from rlx.sweeps.tuning.study import StoredStudy

    monkeypatch.chdir(tmp_path)
    words = ["+search=ppo", f"hydra/sweeper/sampler={sampler}", "hydra.sweeper.sampler.seed=3"]
    with composing("config", None) as composer:
        composed = composer.compose(words)
        plan = plan_sweepers_search(HydraCommand.parse(words), composer, composed)
    study = StoredStudy(plan.search, composed, SweepFolder(tmp_path))
    for value in 1.0, 3.0, 2.0:
        trial = study.ask()
        trial.scores.append(Score(1, value, value))
        for _ in range(2):
            study.tell(trial)
    stored = study_of(tmp_path, "cartpole-ppo").trials
    assert [each.value for each in stored] == [1, 3, 2]
    assert study.best()[0].params == stored[1].params != stored[0].params
