"""Hydra's Optuna sweeper is refused with its replacement, and its stored searches still open."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from commands import contents, record, toy

from rlx.runs.folder import SweepFolder
from rlx.runs.sweep import read_sweep

HERE = Path(__file__).parent
AS_THE_SWEEPER = "tune.rungs=1 tune.seeds=0 tune.space=[]"
PPO_SPACE = (
    "algo.learning_rate=tag(log,interval(1e-5,3e-3)) algo.ent_coef=tag(log,interval(1e-6,3e-2)) "
    "algo.gamma=0.98,0.99,0.995 algo.gae_lambda=interval(0.8,1.0) algo.n_epochs=5,10,20"
)
SEARCH_FILE = """\
# @package _global_
defaults:
  - override /algo: a2c
  - override /hydra/sweeper: optuna
  - override /hydra/sweeper/sampler: grid
eval: {episodes: 1}
hydra:
  mode: MULTIRUN
  sweeper:
    sampler: {seed: 1}
    storage: sqlite:///tuning.db
    n_trials: 2
    params:
      +env.kwargs.length: range(4, 8, 2)
"""
OLDER_SPACE = """\
defaults: [config, override hydra/sweeper: optuna, _self_]
hydra:
  sweeper:
    search_space:
      algo.gamma: {type: float, low: 0.5, high: 1, log: true}
      algo.n_steps: {type: int, low: 2, high: 8, step: 2}
      n_envs: {type: int, low: 2, high: 8}
      name: {type: categorical, choices: [x, 0.5]}
"""


def replacement(command):
    """Return the words of the rlx tune command with which a refusal ends."""
    program, *words = shlex.split(command.wait(2).stderr.splitlines()[-1])
    assert (program, words[0]) == ("rlx", "tune")
    return words


@pytest.mark.parametrize(
    ("typed", "expected", "left_out"),
    [
        (
            "-m +search=ppo env=cartpole hydra.sweeper.n_trials=7",
            f"{PPO_SPACE} algo=ppo env=cartpole tune.trials=7 {AS_THE_SWEEPER} parallel=1",
            [],
        ),
        (
            "+search=ppo algo.gamma=0.9 parallel=3",
            PPO_SPACE.replace("0.98,0.99,0.995", "0.9")
            + f" algo=ppo parallel=3 tune.trials=20 {AS_THE_SWEEPER}",
            [],
        ),
        (
            "-m hydra/sweeper=optuna +hydra.sweeper.params.algo.n_steps='1,2' "
            "hydra.sweeper.n_jobs=4 "
            "hydra/launcher=joblib hydra/sweeper/sampler=cmaes hydra.sweeper.sampler.seed=3 "
            "hydra.sweeper.direction=minimize hydra.sweeper.storage=mysql://me:hunter22@db/x",
            f"algo.n_steps=1,2 tune.trials=20 {AS_THE_SWEEPER} parallel=4",
            ["hydra.sweeper.storage", "sampler", "direction=minimize"],
        ),
        (
            "-m hydra/sweeper=optuna hydra/launcher=submitit_slurm hydra.launcher.timeout_min=5",
            "tune.trials=20 tune.rungs=1 tune.seeds=0 parallel=1 hardware=slurm",
            ["hydra.launcher.timeout_min"],
        ),
        (
            "-m --config-dir . --config-name older",
            "--config-dir . --config-name older algo.gamma=tag(log,float(interval(0.5,1.0))) "
            "algo.n_steps=range(2,8,2) n_envs=int(interval(2,8)) name=x,0.5 tune.trials=20 "
            f"{AS_THE_SWEEPER} parallel=1",
            [],
        ),
        (
            "-m --config-dir . --config-name bare hydra/sweeper=optuna seed=0,1",
            "--config-dir . --config-name bare seed=0,1 hydra/sweeper=optuna tune.trials=3 "
            f"{AS_THE_SWEEPER} parallel=1",
            ["searching over seed"],
        ),
    ],
    ids=["shipped file", "without -m", "typed keys", "slurm", "search_space", "keys in a file"],
)
def test_the_refusal_prints_the_equivalent_command(start, tmp_path, typed, expected, left_out):
    (tmp_path / "older.yaml").write_text(OLDER_SPACE)
    (tmp_path / "bare.yaml").write_text(
        "defaults: [config, _self_]\nhydra: {sweeper: {n_trials: 3}}"
    )
    command = start("train", *typed.split())
    assert replacement(command) == ["tune", *expected.split()]
    listed = "".join(re.findall("no counterpart of: .*", command.stderr))
    assert all(name in listed for name in left_out) and bool(listed) == bool(left_out)
    assert "hunter22" not in command.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"older.yaml", "bare.yaml"}


@pytest.mark.long
def test_the_printed_command_runs_a_users_search_file(start, tmp_path):
    (tmp_path / "my conf/search").mkdir(parents=True)
    (tmp_path / "my conf/search/mine.yaml").write_text(SEARCH_FILE)
    words = "--config-dir", "my conf", "+search=mine", *toy(), "total_timesteps=20", "name=it's"
    refused = start("train", *words, "hardware.vec=inline", "hydra.sweep.dir=found")
    tuned = start(*replacement(refused)).wait()
    trials = read_sweep(SweepFolder(tmp_path / "found")).search.trials
    lengths = [trial.params["++env.kwargs.length"] for trial in trials]
    assert [trial.scores[0].value for trial in trials] == lengths
    assert len(lengths) == 2 and set(lengths) <= {4, 6, 8}
    assert not (tmp_path / "tuning.db").exists()

    start(*shlex.split(tuned.stdout.splitlines()[-1])[1:], "hydra.run.dir=best").wait()
    best = record(tmp_path / "best")
    assert (best["evaluation"], best["config"]["algo"]["name"]) == (max(lengths), "a2c")
    assert best["config"]["name"] == "it's"


@pytest.mark.long
def test_an_early_search_is_rebuilt_from_its_runs(start, tmp_path):
    shutil.unpack_archive(HERE / "format-1-search.zip", tmp_path)
    stored = contents(tmp_path)
    report = start("report", "search").wait().stdout
    assert re.findall(r"\n(\d) +finished +512 +([\d.]+) +(\S+)", report) == [
        ("0", "120.5", "0.000108"),
        ("2", "100.5", "2.23e-05"),
        ("1", "99.5", "0.000216"),
    ]
    assert contents(tmp_path) == stored
    assert "no stored space" in start("resume", "search", "tune.trials=4").wait(2).stderr


@pytest.mark.long
def test_a_stored_search_that_minimised_goes_on_without_its_database(start, tmp_path):
    shutil.unpack_archive(HERE.parent / "formats/format-1.tar.xz", tmp_path, filter="data")
    sweep = SweepFolder(tmp_path / "sweeper-search")
    values = json.loads(sweep.record_file.read_text())
    values["search"]["sweeper"]["direction"] = "minimize"
    values["search"]["fixed"] += ["hydra/sweeper/sampler=cmaes", "hydra.sweeper.sampler.seed=1"]
    sweep.record_file.write_text(json.dumps(values))
    database = (sweep.path / "tuning.db").read_bytes()

    command = start("resume", sweep.path, "tune.seeds=1").wait()
    assert "algo.learning_rate" not in command.stderr  # A searched key has not "changed".
    assert "whether trial 0 beats the defaults" in command.stdout  # It scored 9.5, against 45.5.
    assert json.loads(sweep.record_file.read_text())["format"] == 2
    assert record(sweep.path / "seeds/defaults/1")["config"]["algo"]["learning_rate"] == 3e-4
    assert (sweep.path / "tuning.db").read_bytes() == database
