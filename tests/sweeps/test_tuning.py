"""Whole searches. On the toy environment a trial's score is its `length`."""

import json
import re
import shlex
import signal

import pytest
from commands import (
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

pytest.importorskip("optuna")
pytestmark = pytest.mark.long

HERE = "hydra.sweep.dir=search"
BRIEF = "eval.episodes=1", "hardware.vec=inline", "algo=a2c", "recipe=zoo"
NO_FINALS = "tune.finalists=1", "tune.seeds=0"


@pytest.fixture
def search(tmp_path):
    return tmp_path / "search"


def search_record(search):
    return json.loads((search / "sweep.json").read_text())["search"]


def printed_command(command):
    return shlex.split(command.stdout.splitlines()[-1])[1:]


def test_a_search_survives_failed_trials_and_its_winner_beats_the_defaults(start, search, tmp_path):
    (tmp_path / "space.yaml").write_text("env.kwargs.length: int(interval(11, 20))\n")
    space = "tune.space=space.yaml", "env.kwargs.fault=null,raise,segfault", "env.kwargs.at=25"
    budget = "total_timesteps=270", "tune.trials=7", "tune.finalists=1", "tune.seeds=4"
    command = start("tune", *toy(), *BRIEF, *space, *budget, "parallel=2", HERE).wait()
    trials = search_record(search)["trials"]
    succeeded = [trial for trial in trials if trial["params"]["++env.kwargs.fault"] == "null"]
    failures = {trial["failure"].rpartition(": ")[2] for trial in trials if trial["failure"]}
    assert failures == {"was killed by SIGSEGV", "the toy broke"}
    best = max(trial["params"]["++env.kwargs.length"] for trial in succeeded)
    assert f"beats the defaults: {best}.0 against 10.0 on 4 fresh seeds" in command.stdout
    assert f"++env.kwargs.length={best}" in printed_command(command)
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
    fewer = ["algo.gradient_steps=2"] if "algo=dqn" in words else []
    command = start("tune", *words, *fewer, *space, *budget, *NO_FINALS, HERE).wait()
    assert [incident["kind"] for incident in record(search / "0")["incidents"]] == ["resume"] * 2
    start(*printed_command(command), "hydra.run.dir=alone").wait()
    assert_same_run(search / "0", tmp_path / "alone")
    assert record(search / "0")["evaluation"] == record(tmp_path / "alone")["evaluation"]
    by_file = shlex.split((search / "best.yaml").read_text().splitlines()[0])[2:]
    shown = [
        start(*words, "--cfg", "job").wait().stdout for words in (by_file, printed_command(command))
    ]
    assert shown[0] == shown[1]


def test_a_search_that_is_stopped_and_killed_ends_like_an_uninterrupted_one(
    start, search, tmp_path
):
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
        assert search_record(search)[part] == search_record(tmp_path / "whole")[part]
    assert command.stdout.splitlines()[:3] == whole.stdout.splitlines()[:3]
    assert "++env.kwargs.pay=1" in printed_command(command)
    assert "cannot change in a search" in start("resume", "search", "algo.gamma=1").wait(2).stderr
    before = contents(search / "0")
    assert "on 2 fresh seeds" in start("resume", "search", "tune.seeds=2").wait().stdout
    assert contents(search / "0") == before


def test_a_search_by_minutes_and_success_rate(start, search):
    keys = "tune.score=success", "tune.minutes=0.001", "tune.rungs=1", "parallel=1", *NO_FINALS
    words = *odd("Success"), "algo=a2c", "total_timesteps=50", "eval.episodes=8"
    command = start("tune", *words, *keys, "env.info_keys=[is_success]", HERE).wait()
    assert [trial["scores"][0]["value"] for trial in search_record(search)["trials"]] == [0.25]
    assert re.search(r"trial 0 +25%", command.stdout)


def test_a_simulator_that_allows_only_one_copy_is_scored_at_each_rung(start, search):
    words = *odd("Costly", limit="machine"), "algo=a2c", "total_timesteps=60", "eval.episodes=1"
    keys = "tune.space=[]", "algo.gamma=0.5,0.9", "tune.trials=1", "tune.rungs=2", *NO_FINALS
    start("tune", *words, *keys, "parallel=1", HERE).wait()
    # The rungs at 20 and 60 steps end with the recipe's rollouts of 8.
    assert [score["step"] for score in search_record(search)["trials"][0]["scores"]] == [24, 64]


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
