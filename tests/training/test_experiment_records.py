"""What real runs record of their code and their past, and what a report makes of it."""

import functools
import importlib
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from commands import QUICK, RLX, TESTS, Command, contents, record
from stable_baselines3.common.callbacks import BaseCallback
from toy_envs import Toy

import rlx
from rlx.analysis.grouping import group_runs
from rlx.analysis.loading import by_lineage, load_runs
from rlx.runs.folder import RunFolder

SHORT = *QUICK, "algo=a2c", "total_timesteps=20", "env.max_episode_steps=5", "hardware.vec=inline"
WAGES = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Wages(CartPoleEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest

gym.register("Wages-v0", Wages)
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlx.launch.start._draw_curve", lambda run: None)


@pytest.fixture
def edit():
    """Writes a module, and has this process forget that it ever imported it."""
    names = set()

    def edit(name, source):
        names.add(name)
        Path(f"{name}.py").write_text(source)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        for env_id in gym.registry.keys() - registered:
            del gym.registry[env_id]

    registered = set(gym.registry)
    yield edit
    for name in names:
        sys.modules.pop(name, None)
    for env_id in gym.registry.keys() - registered:
        del gym.registry[env_id]


def trained(name, *words, **given):
    return rlx.train(*SHORT, *words, f"hydra.run.dir={name}", **given).path


def groups(*paths):
    """By label, the names of the runs in each independent sample."""
    runs = load_runs([Path(path) for path in paths or "."], by_step=True)
    return {
        group.label: ["+".join(run.name for run in shared) for shared in by_lineage(group.runs)]
        for group in group_runs(runs)
    }


class Bonus(BaseCallback):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def _on_step(self):
        return True


@pytest.mark.long
def test_environments_and_callbacks_from_python_are_told_apart():
    trained("a", env=lambda: Toy(length=3))
    trained("b", "seed=1", env=lambda: Toy(length=3))
    trained("c", "seed=2", env=lambda: Toy(length=4))
    assert groups() == {"length=3": ["a", "b"], "length=4": ["c"]}
    used = Bonus(1)
    for seed, callbacks in enumerate([[], [used], [used], [Bonus(2)]]):
        trained(f"with/{seed}", f"seed={seed}", env=functools.partial(Toy), callbacks=callbacks)
    assert groups("with/0", "with/1", "with/2") == {"a2c": ["0"], "callbacks=Bonus": ["1", "2"]}
    assert groups("with/1", "with/3") == {"size=1": ["1"], "size=2": ["3"]}
    rlx.resume("with/1", "total_timesteps=30", callbacks=[used])
    rlx.resume("with/2", "total_timesteps=30", callbacks=[Bonus(2)])
    changed = [[change["key"] for change in record(Path("with", name))["changes"]] for name in "12"]
    assert changed == [["total_timesteps"], ["total_timesteps", "code.callbacks.Bonus.size"]]


def test_a_resume_says_what_the_schedule_does_and_is_kept_apart(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rlx"), "handlers", [caplog.handler])
    for rate in "0.01", "lin_0.01":
        words = "env=gym", "env.id=CartPole-v1", "recipe=sb3", f"algo.learning_rate={rate}"
        trained(f"{rate}/straight", *words, "total_timesteps=40", "seed=1")
        rlx.resume(trained(f"{rate}/extended", *words), "total_timesteps=40")
        said = "learning_rate=lin_0.01 jumps from 0 to 0.005, and then goes to 0." in caplog.text
        assert said == ("budget changes" in caplog.text) == (rate == "lin_0.01")
    assert groups("0.01") == {"a2c": ["extended", "straight"]}
    apart = {"total_timesteps was 20 until step 20": ["extended"], "a2c": ["straight"]}
    assert groups("lin_0.01") == apart


def test_runs_from_the_same_weights_share_a_history_wherever_those_lay():
    words = "env=gym", "env.id=CartPole-v1", "recipe=sb3"
    shutil.copytree(trained("source", *words), "copy")
    trained("runs/a", *words, "init=source", "seed=1")
    trained("runs/b", *words, "init=copy/model.zip", "seed=2")
    rlx.resume("source", "total_timesteps=30")
    trained("runs/c", *words, "init=source", "seed=3")
    assert list(groups("runs").values()) == [["a+b"], ["c"]]


def test_an_edited_reward_is_another_experiment(edit):
    edit("wages", WAGES)
    trained("0", "env=wages:Wages-v0")
    edit("wages", WAGES.replace("1.0", "20.0"))
    trained("1", "env=wages:Wages-v0", "seed=1")
    assert [label[:10] for label in groups()] == ["wages.py #"] * 2
    rlx.resume("0", "total_timesteps=30")
    assert record(Path("0"))["score"] == 100
    assert [change["key"] for change in record(Path("0"))["changes"]] == [
        "total_timesteps",
        "source.wages",
    ]


@pytest.mark.long
def test_forks_of_forks_share_a_history_after_their_parent_is_gone(start):
    words = "env=gym", "env.id=CartPole-v1", "recipe=sb3", "algo.learning_rate=0.01"
    trained("parent", *words)
    trained("other", *words, "seed=1", "total_timesteps=40")
    start("fork", "parent", "seed=1", "total_timesteps=30", "hydra.run.dir=child").wait()
    start("fork", "parent", "seed=2", "total_timesteps=40", "hydra.run.dir=sibling").wait()
    last = start("fork", "child", "seed=3", "total_timesteps=40", "hydra.run.dir=grandchild").wait()
    assert "mean of the last 2 episodes since step 30" in last.stdout
    shutil.rmtree("parent")
    shutil.rmtree("child")
    assert groups() == {"a2c": ["grandchild+sibling", "other"]}


@pytest.mark.long
def test_runs_of_the_last_release_pool_with_new_ones_of_the_same_code(edit, tmp_path):
    shutil.unpack_archive(TESTS / "formats/format-1.tar.xz", tmp_path, filter="data")
    source, words = Path("stored_code.py").read_text(), record(Path("wrappers"))["overrides"]
    words.append("recipe=sb3")
    for name, seed, added in ("same", 1, ""), ("edited", 2, "EDITED = True\n"):
        edit("stored_code", source + added)
        rlx.train(
            *words, f"seed={seed}", "hardware.vec=inline", "eval.every=0", f"hydra.run.dir={name}"
        )
    assert list(groups("wrappers", "same", "edited").values()) == [["wrappers", "same"], ["edited"]]
    assert list(groups("sweep").values()) == [["0", "1"], ["2", "3"]]
    shutil.move("on-policy", "moved")
    assert [len(runs) for runs in by_lineage(load_runs([Path("moved"), Path("fork")]))] == [2]


def test_a_lock_ends_with_its_block(tmp_path):
    run = RunFolder(tmp_path)
    with run.lock():
        assert run.is_live()
    assert not run.is_live()


@pytest.fixture
def blocked(tmp_path):
    """A run that cannot be copied to its end until its evaluations.csv, a pipe, is written to."""
    parent = trained("parent", "env=gym", "env.id=CartPole-v1", "recipe=sb3")
    os.mkfifo(parent / "evaluations.csv")
    return parent


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_fork_that_is_stopped_as_it_copies_leaves_no_run(start, blocked, tmp_path, number):
    words = "fork", blocked, "algo.gamma=0.5", "total_timesteps=30", "hydra.run.dir=new/child"
    fork = start(*words).until(lambda: any(tmp_path.glob("new/*/checkpoints/20/model.zip")))
    fork.signal(number).wait(-number if number == signal.SIGKILL else 128 + number)
    assert not (tmp_path / "new/child").exists()
    if number == signal.SIGKILL:
        (blocked / "evaluations.csv").unlink()
        start(*words).wait()
        assert os.listdir("new") == ["child"]
    else:
        assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "words",
    [
        ["fork", "parent"],
        ["train", *SHORT, "env=gym", "env.id=CartPole-v1", "recipe=sb3", "init=parent"],
    ],
)
def test_a_full_disk_leaves_nothing_of_a_copy(tmp_path, words):
    trained("parent", "env=gym", "env.id=CartPole-v1", "recipe=sb3")
    (tmp_path / "child").mkdir()
    (tmp_path / "child/notes.txt").write_text("mine")
    words = [*words, "total_timesteps=30", "hydra.run.dir=child"]
    full = Command(words, tmp_path, limits={resource.RLIMIT_FSIZE: 20_000}).wait(1)
    assert "The disk is full" in full.stderr
    assert os.listdir("child") == ["notes.txt"]
    if words[0] == "fork":
        Command(words, tmp_path).wait()
        assert record(tmp_path / "child")["timesteps"] == 30


@pytest.mark.parametrize(
    ("path", "word"), [("monitor/0.0.monitor.csv", "total_timesteps=30"), (".", "name=new")]
)
def test_a_read_only_run_is_refused_with_a_remedy(path, word):
    # Root may write anywhere, until it gives that right up.
    as_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if os.geteuid() == 0 and (not shutil.which("setpriv") or subprocess.call([*as_user, "true"])):
        pytest.skip("needs setpriv, or a user other than root")
    run = trained("run", "env=gym", "env.id=CartPole-v1", "recipe=sb3")
    before = contents(run)
    (run / path).chmod(0o555)
    command = [*(as_user if os.geteuid() == 0 else []), *RLX, "resume", "run", word]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "chmod -R u+w run" in result.stderr
    assert contents(run) == before
