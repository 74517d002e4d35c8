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
    space = (
        "tune.space=[]",
        "algo.learning_rate=lin_0.001,cos_0.002",
        "tune.trials=1",
        "tune.rungs=3",
    )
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
    words += "tune.trials=4", "tune.finalists=2", "tune.seeds=1", "algo.gamma=0.5,0.6"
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
    for part in "trials", "race", "winner", "fresh":
        assert search_record(search)[part] == search_record(tmp_path / "whole")[part]
    assert command.stdout.splitlines()[:3] == whole.stdout.splitlines()[:3]
    assert "++env.kwargs.pay=1" in printed_command(command)
    assert "cannot change in a search" in start("resume", "search", "algo.gamma=1").wait(2).stderr
    before = contents(search / "0")
    assert "on 2 fresh seeds" in start("resume", "search", "tune.seeds=2").wait().stdout
    assert contents(search / "0") == before


def test_a_search_by_success_rate(start, search):
    keys = "tune.score=success", "tune.trials=1", "tune.rungs=1", "parallel=1", *NO_FINALS
    words = *odd("Success"), "algo=a2c", "total_timesteps=50", "eval.episodes=8"
    command = start("tune", *words, *keys, "env.info_keys=[is_success]", HERE).wait()
    assert [trial["scores"][0]["value"] for trial in search_record(search)["trials"]] == [0.25]
    assert re.search(r"trial 0 +25%", command.stdout)
    assert "No other trial beat the defaults, which are trial 0" in command.stdout


def test_a_search_stops_its_runs_when_its_minutes_are_over(start, search):
    words = *toy(delay=0.01), *BRIEF, "total_timesteps=1000000", "parallel=1", HERE
    command = start("tune", *words, "tune.minutes=0.1").wait(1)
    assert "No trial reached its end in time" in command.stderr
    before = search_record(search)
    assert len(before["trials"]) <= 1 and before["elapsed"] >= 4
    assert advice(command.stderr) == ["resume", "search", "tune.minutes=1"]
    assert not any(record(run)["state"] == "running" for run in search.glob("0"))


def test_all_steps_stay_within_the_runs_and_no_rollout_passes_its_rung(start, search):
    space = "tune.space=[]", "algo.n_steps=7,45,70", "env.kwargs.length=int(interval(11,20))"
    budget = "total_timesteps=100", "tune.runs=10", "tune.seeds=1", "n_envs=1", "parallel=2"
    command = start("tune", *toy(), *BRIEF, *space, *budget, HERE).wait()
    assert "Cost: at most 1,000 steps, which is 10 full runs." in command.stderr
    found, jobs = search_record(search), json.loads((search / "sweep.json").read_text())["jobs"]
    assert 600 < sum(record(search / job["folder"])["timesteps"] for job in jobs) <= 1000
    steps = {7: [49, 98], 45: [45, 90], 70: []}
    for trial in found["trials"]:
        n_steps, scores = trial["params"]["algo.n_steps"], trial["scores"]
        assert [score["step"] for score in scores] == steps[n_steps][: trial["rung"] + 1]
        assert ("One update of these settings takes 70" in str(trial["failure"])) == (n_steps == 70)
    choosing = {0, *(run["seed"] for run in found["race"])}
    assert len(choosing) > 1 and choosing.isdisjoint(run["seed"] for run in found["fresh"])
    assert {run["trial"] for run in found["fresh"]} == {None, found["winner"]}


def test_steps_past_a_rung_are_taken_from_the_budget(start, search):
    # An update of ARS plays two episodes for each delta, so it takes 20 steps or 400.
    space = "tune.space=[]", "algo.n_delta=1,20", "algo.learning_rate=interval(0.01,0.1)"
    words = *toy(), *BRIEF, "algo=ars", "algo.n_top=1", "env.kwargs.length=10", *space
    budget = "total_timesteps=120", "tune.runs=8", *NO_FINALS, "parallel=1"
    command = start("tune", *words, *budget, HERE).wait()
    trials = search_record(search)["trials"]
    assert 600 < sum(record(search / trial["folder"])["timesteps"] for trial in trials) <= 960 + 400
    assert "Cost: about 960 steps" in command.stderr
    assert "no evaluation within 60 steps, since each waits for an update" in command.stderr


def test_a_simulator_that_allows_only_one_copy_is_scored_at_each_rung(start, search):
    words = *odd("Costly", limit="machine"), "algo=a2c", "total_timesteps=60", "eval.episodes=1"
    keys = "tune.space=[]", "algo.gamma=0.5,0.9", "tune.trials=1", "tune.rungs=2", *NO_FINALS
    start("tune", *words, *keys, "parallel=1", HERE).wait()
    # The recipe's rollouts of 8 end before the rungs at 30 and 60 steps.
    assert [score["step"] for score in search_record(search)["trials"][0]["scores"]] == [24, 56]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune.trails=5", "Did you mean tune.trials?"),
        ("tune.space=[]", "There is nothing to tune"),
        ("tune.space=nowhere.yaml", "Cannot read tune.space=nowhere.yaml"),
        ("algo=a2c,ppo", "algo must be the same in all trials"),
        ("algo.gamma=interval(0.9,1.5)", "algo.gamma=1.5 is not valid"),
        ("algo.ent_coef=tag(log,interval(0,1))", "on a log scale it must be above 0"),
        ("tune.runs=8 tune.seeds=4", "Raise tune.runs"),
        ("recipe=sb3 total_timesteps=1000", "One update of the defaults takes 2,048 steps"),
        ("eval.episodes=0", "Raise eval.episodes"),
        ("stop.patience=2 eval.every=1000", "tune.rungs=1"),
        ("hydra/launcher=submitit_slurm", "write hardware=slurm"),
        ("tune.score=success", "needs is_success"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_it_starts(start, tmp_path, words, message):
    assert message in start("tune", *words.split()).wait(2).stderr
    assert list(tmp_path.iterdir()) == []
