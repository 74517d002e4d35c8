"""Keywords, dicts and Python objects as the arguments of the API, and its sweeps and checks."""

import os
import subprocess
import sys
import threading
import types

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
import user_code
from commands import QUICK, assert_same_run, record
from hydra.core.hydra_config import HydraConfig
from toy_envs import Levels

import rlx
from rlx.api.request import Request
from rlx.config.secrets import revealed
from rlx.errors import InputError

A2C = *QUICK, "algo=a2c", "n_envs=2", "hardware.threads=1"
SHORT = *A2C, "total_timesteps=40", "eval.episodes=1", "eval.every=0"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pays(*amounts):
    return pd.DataFrame({"pay": amounts}, index=pd.date_range("2030-01-01", periods=len(amounts)))


def local_ledger():
    """Return a class that no other process can import, as one from a notebook's cell."""

    class Ledger(gym.Env):
        observation_space = gym.spaces.Box(0, 100, (1,), np.float32)
        action_space = gym.spaces.Discrete(2)

        def __init__(self, table, broker=None):
            assert broker is None or broker.api_key.endswith("9f3k2")
            self.amounts = table.pop("pay").tolist()  # Each copy needs a table of its own.

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.day = 0
            return np.float32([0]), {}

        def step(self, action):
            self.day += 1
            is_over = self.day == len(self.amounts)
            return np.float32([self.day]), self.amounts[self.day - 1], is_over, False, {}

    return Ledger


def test_keywords_and_dicts_give_the_run_that_words_give():
    words = "env=CartPole-v1", "algo=a2c", "total_timesteps=400", "algo.gamma=0.9", "seed=3"
    layers = "algo.policy_kwargs.net_arch=[8,4]", "algo.policy_kwargs.activation_fn=ELU"
    by_words = rlx.train(*QUICK, *words, *layers, "tags=[a,'b c']")
    policy_kwargs = {"net_arch": (8, 4), "activation_fn": torch.nn.ELU}
    by_keywords = rlx.train(
        *QUICK,
        env="CartPole-v1",
        algo="a2c",
        total_timesteps=4e2,
        seed=np.int64(3),
        tags=["a", "b c"],
        config={"algo.gamma": 0.9, "algo": {"policy_kwargs": policy_kwargs}},
    )
    assert_same_run(by_keywords.path, by_words.path)
    assert (by_keywords.config.tags, by_keywords.config.algo.gamma) == (["a", "b c"], 0.9)


@pytest.mark.parametrize(
    "value",
    [
        "1",
        "null",
        "a b,\\'\"ü\n\\",
        [1, [2.0, None, "true"], float("inf")],
        {"cost": {"fixed": 1}, "empty": {}},
        {"null": 1, 2: "two", "a.b": 3},
        (3, 4),
        list(range(1000)),
        np.float32([1, 2]),
        [np.arange(20), {"inner": range(3)}],
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_environment_gets_back_what_was_given(value):
    config = Request.of(env="CartPole-v1", env_kwargs={"value": value}).resolve().config
    assert repr(revealed(config.env.kwargs, "env.kwargs")) == repr({"value": value})


def test_a_table_is_kept_as_it_was_and_decides_which_runs_are_repeats():
    ledger, table = local_ledger(), pays(1.0, 2.0, 4.0)
    variant = {"eval.kwargs": {"table": pays(10.0, 20.0)}}
    first = rlx.train(*SHORT, env=ledger, env_kwargs={"table": table}, config=variant)
    copy = rlx.train(*SHORT, env=ledger, env_kwargs={"table": table.copy()}, config=variant, seed=1)
    table.iloc[0, 0] = 100.0
    edited = rlx.train(*SHORT, env=ledger, env_kwargs={"table": table}, config=variant, seed=2)
    groups = rlx.load_episodes(first, copy, edited).groupby("seed").experiment.first()
    assert groups[0] == groups[1] != groups[2]
    assert (set(edited.episodes().r), first.evaluate().mean) == ({106}, 30)
    assert first.evaluate(env_kwargs={"table": pays(5.0)}).mean == 5


@pytest.mark.long
def test_commands_find_the_objects_of_a_moved_run(start):
    variant = {"eval.kwargs": {"table": pays(10.0, 20.0)}}
    run = rlx.train(*SHORT, env=local_ledger(), env_kwargs={"table": pays(7.0)}, config=variant)
    moved = run.path.rename("moved")
    resumed = start("resume", moved, "total_timesteps=80", "hardware.vec=process").wait()
    assert "not exact" not in resumed.stderr
    assert (set(rlx.load(moved).episodes().r), record(moved)["evaluation"]) == ({7}, 30)
    for file in moved.glob("objects/*"):
        file.unlink()
    assert "Restore that file" in start("eval", moved).wait(2).stderr
    rlx.resume(moved, env_kwargs={"table": pays(7.0)}, config=variant)
    assert len(list(moved.glob("objects/*"))) == 2


def test_a_secret_inside_an_object_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ["FEED_PASSWORD"] = "pw-5d1c77e0"
    broker = types.SimpleNamespace(api_key="sk-live-9f3k2", feed=("db", "pw-5d1c77e0"))
    broker.sources = ["postgresql://me:tiger7c41@db/prices", "Server=db;Password=lion90ab;"]
    run = rlx.train(*SHORT, env=local_ledger(), env_kwargs={"table": pays(1.0), "broker": broker})
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"sk-live" not in stored
    assert b"5d1c77e0" not in stored
    assert b"tiger7c41" not in stored
    assert b"lion90ab" not in stored
    assert revealed(dict(run.config.env.kwargs), "env.kwargs")["broker"] == broker
    del os.environ["RLX_SECRET_ENV_KWARGS_BROKER_API_KEY"]
    with pytest.raises(InputError, match="export RLX_SECRET_ENV_KWARGS_BROKER_API_KEY"):
        run.evaluate()


def test_a_password_in_the_code_of_an_environment_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def make():
        """Connect to postgresql://USER:PASSWORD@HOST, or with Password={}."""
        assert "postgresql://me:puma31d7@db".partition("me:")[2][::-1] == "bd@7d13amup"
        return gym.make("CartPole-v1")

    run = rlx.train(*SHORT, env=make)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"puma31d7" not in stored
    held = {name: text for name, text in os.environ.items() if name.startswith("RLX_SECRET_")}
    assert held == {"RLX_SECRET_ENV_KWARGS": "puma31d7"}
    del os.environ["RLX_SECRET_ENV_KWARGS"]
    with pytest.raises(InputError, match="export RLX_SECRET_ENV_KWARGS"):
        rlx.load(run.path).evaluate()


def test_equal_objects_get_one_handle_in_every_process():
    script = (
        "import pandas as pd; from rlx.api.request import Request; "
        "kwargs = {'table': pd.DataFrame({'pay': [1.5, 2.0]}), 'names': {'a', 'b', 'c'}}; "
        "print(Request.of(env_kwargs=kwargs).words)"
    )
    kwargs = {"table": pd.DataFrame({"pay": [1.5, 2.0]}), "names": {"c", "b", "a"}}
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str(Request.of(env_kwargs=kwargs).words)
    alike = np.float32([1]), np.float64([1]), (1.0,), {1: 0, 2: 0}, {2: 0, 1: 0}
    assert len({Request.of(env_kwargs={"value": value}).words[0] for value in alike}) == len(alike)


def test_a_fork_continues_exactly_with_its_callbacks(tmp_path):
    words = *A2C, "total_timesteps=200", "checkpoint.every=100"
    parent = rlx.train(*words, env=Levels, callbacks=user_code.Curriculum())
    with pytest.raises(InputError, match=r"callbacks=\[Curriculum"):
        parent.fork(checkpoint=100)
    folder = {"hydra.run.dir": tmp_path / "a fork"}
    same = parent.fork(checkpoint=100, callbacks=user_code.Curriculum(), config=folder)
    assert same.path == tmp_path / "a fork"
    assert_same_run(same.path, parent.path)
    slower = parent.fork(
        total_timesteps=220, config={"algo.learning_rate": 1e-5}, callbacks=user_code.Curriculum()
    )
    assert (slower.config.algo.learning_rate, record(slower.path)["parent"]["step"]) == (1e-5, 200)
    assert "finished" in slower._repr_html_()


def test_check_returns_its_findings_and_shows_them_as_text():
    result = rlx.check(local_ledger(), env_kwargs={"table": pays(1.0, 2.0)}, algo="a2c", steps=20)
    assert result.can_train
    assert result.estimate.algo == "a2c"

    class Broken(local_ledger()):
        def step(self, action):
            raise ValueError("<b>no feed</b>")

    broken = rlx.check(Broken, env_kwargs={"table": pays(1.0)})
    assert (broken.can_train, broken.findings[-1].verdict) == (False, "FAILED")
    assert "&lt;b&gt;no feed" in broken._repr_html_()
    assert "<b>no feed</b>" in repr(broken)


def test_a_list_is_swept_unless_it_is_the_keys_one_value():
    request = Request.of(
        env=["CartPole-v1", "pendulum"],
        env_kwargs={"sizes": [1, 2]},
        keys={"seed": range(2), "baselines": ["random", "a.b"], "tags": [["x"], ["y"]]},
        config={"env.kwargs.g": [9, 10], "algo.policy_kwargs": {"net_arch": [8, 8]}},
        is_sweep=True,
    )
    assert request.words == [
        *("env=CartPole-v1,pendulum", "seed=0,1", "baselines=[random,a.b]", "tags=[x],[y]"),
        *("env.kwargs.sizes=[1,2]", "env.kwargs.g=9,10", "algo.policy_kwargs.net_arch=[8,8]"),
    ]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (rlx.train, {"sed": 1}, "Did you mean seed"),
        (rlx.train, {"seed": 1, "config": {"seed": 2}}, "seed is given twice"),
        (rlx.train, {"env": "CartPol-v1"}, "Did you mean CartPole-v1"),
        (rlx.train, {"config": ["seed=1"]}, "config= takes a dict"),
        (rlx.train, {"algo": dict}, "algo._target_"),
        (rlx.train, {"seed": pays(1.0)}, "seed cannot be a DataFrame"),
        (rlx.train, {"env_kwargs": {"lock": threading.Lock()}}, "lock cannot be pickled"),
        (rlx.train, {"env_kwargs": {"credentials": ("me", "pw")}}, "named like a secret"),
        (rlx.sweep, {"seed": []}, "seed has no values"),
        (rlx.sweep, {"env": [Levels, Levels]}, "one call for each"),
        (rlx.sweep, {"callbacks": [user_code.Watcher()]}, "Name their classes"),
        (rlx.sweep, {"tune": {"trials": 2}}, "is for rlx.tune"),
        (rlx.tune, {"config": {"hydra.run.dir": "x"}}, "takes hydra.sweep.dir"),
        (rlx.resume_sweep, {"path": "."}, "use rlx.resume"),
        (rlx.check, {}, "Name the environment"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_no_folder(tmp_path, function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(**arguments)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_a_parallel_sweep_of_a_local_class_gives_the_runs_that_train_gives():
    ledger, tables = local_ledger(), [pays(1.0, 2.0), pays(1.0, 2.0, 3.0)]
    runs = rlx.sweep(*SHORT, env=ledger, config={"env.kwargs.table": tables}, parallel=2)
    assert [record(run.path)["evaluation"] for run in runs] == [3, 6]
    assert not HydraConfig.initialized()
    alone = rlx.train(*SHORT, env=ledger, env_kwargs={"table": tables[1]})
    assert_same_run(runs[1].path, alone.path)
    assert rlx.load_episodes(runs[1], alone).experiment.nunique() == 1
    assert runs._repr_html_().count("finished") == 2


@pytest.mark.long
def test_a_search_of_a_local_class_finds_its_best_run_and_resumes_as_a_command(start):
    search = rlx.tune(
        *SHORT,
        env=local_ledger(),
        env_kwargs={"table": pays(1.0)},
        config={"eval.kwargs.table": [pays(2.0), pays(9.0), pays(4.0)]},
        tune={"trials": 2, "rungs": 1, "seeds": 0, "space": []},
        parallel=2,
    )
    assert search.best.evaluate().mean == search.trials.score.max()
    assert search.best_config == {"eval.kwargs.table": search.best.config.eval.kwargs.table}
    assert not (search.path / "best.yaml").exists()
    start("resume", search.path, "tune.trials=3").wait()
    assert rlx.status(search).state.tolist() == ["finished"] * 3
