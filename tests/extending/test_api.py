"""Training from Python, in the test's own process."""

import concurrent.futures
import logging
import os
import random
import resource
import signal
import subprocess
import sys

import gymnasium as gym
import hydra
import numpy as np
import psutil
import pytest
import torch
import torch._dynamo  # Its first import sets a variable, which is no change made by rlx.
import user_code
from commands import QUICK, assert_same_run, callback, checkpoint_steps, record, toy
from hydra.core.config_store import ConfigStore
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize
from threadpoolctl import threadpool_info
from toy_envs import Levels, Toy

import rlx
from rlx.errors import DivergedError, InputError

A2C = *QUICK, "algo=a2c", "n_envs=2"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Interrupts(user_code.Curriculum):
    def __init__(self, at=None, number=signal.SIGINT):
        super().__init__()
        self.at, self.number = at, number

    def _on_step(self):
        if self.num_timesteps == self.at:
            signal.raise_signal(self.number)
        return super()._on_step()


def process_state():
    logger = logging.getLogger("rlx")
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "alarm": signal.getitimer(signal.ITIMER_REAL),
        "generators": (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            torch.get_rng_state().tolist(),
        ),
        "threads": (torch.get_num_threads(), {pool["num_threads"] for pool in threadpool_info()}),
        "logger": (list(logger.handlers), logger.level, logger.propagate),
        "process": (list(sys.path), list(sys.argv), os.getcwd(), dict(os.environ)),
        "limit": resource.getrlimit(resource.RLIMIT_NOFILE),
        "children": psutil.Process().children(),
        "files": {file.path for file in psutil.Process().open_files() if "outputs" in file.path},
        "hydra": sorted(ConfigStore.instance().repo),
    }


def test_python_and_the_command_line_give_the_same_run(train, run):
    words = *toy("Levels"), "algo=a2c", "n_envs=2", "total_timesteps=600"
    train(*words, *callback("Curriculum")).wait()
    by_words = rlx.train(*QUICK, *words, *callback("Curriculum"))
    by_objects = rlx.train(
        *A2C, "total_timesteps=600", env=Levels, callbacks=[user_code.Curriculum()]
    )
    assert_same_run(by_words.path, run)
    assert_same_run(by_objects.path, run)
    assert by_words.config == record(run)["config"]
    assert (by_objects.config.env.name, by_objects.config["n_envs"]) == ("Levels", 2)
    assert {path.name for path in by_words.path.iterdir()} == {path.name for path in run.iterdir()}


def test_an_interrupt_saves_and_leaves_the_process_as_it_was(start):
    words = *A2C, "total_timesteps=600", "hardware.threads=3", "eval.episodes=1", "eval.every=0"
    reference = rlx.train(*words, env=Levels, callbacks=[Interrupts()])
    before = process_state()
    with pytest.raises(KeyboardInterrupt, match="saved"):
        rlx.train(*words, "hydra.run.dir=outputs/run", env=Levels, callbacks=[Interrupts(at=250)])
    assert process_state() == before
    run = rlx.load("outputs/run")
    assert (run.state, checkpoint_steps(run.path)) == ("interrupted", [250])

    with pytest.raises(InputError, match=r"callbacks=\[Interrupts\(...\)\]"):
        rlx.resume(run)
    assert "given from Python" in start("resume", run.path).wait(2).stderr
    before = process_state()
    assert rlx.resume(run.path, env=Levels, callbacks=[Interrupts()]).state == "finished"
    run.evaluate(episodes=1), run.policy(), run.episodes(), run.metrics()
    assert process_state() == before
    assert_same_run(run.path, reference.path)


def test_another_stop_signal_saves_and_then_reaches_the_programs_own_handler():
    def leave(number, frame):
        raise SystemExit(checkpoint_steps(rlx.load("outputs").path))

    before = signal.signal(signal.SIGTERM, leave)
    try:
        with pytest.raises(SystemExit, match=r"\[20\]"):
            rlx.train(*A2C, env=Levels, callbacks=Interrupts(20, signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)


def test_it_trains_from_another_thread_and_inside_a_hydra_program(tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            run = pool.submit(rlx.train, *A2C, "total_timesteps=20").result()
        assert hydra.compose("mine").answer == 42
    assert run.state == "finished"


@pytest.mark.long
def test_a_local_class_reaches_workers_videos_and_later_commands(start):
    length = 7

    class Local(Toy):
        def __init__(self, extra=0, render_mode=None):
            super().__init__(length + extra, render_mode=render_mode)

    words = "env.kwargs.extra=1", "hardware.vec=process", "eval.episodes=1", "total_timesteps=40"
    run = rlx.train(*A2C, *words, env=Local)
    assert (record(run.path)["evaluation"], set(run.episodes().r)) == (8, {8})
    assert "not exact" not in start("resume", run.path, "total_timesteps=80").wait().stderr
    assert "8 steps" in start("record", run.path).wait().stdout
    video = run.record("longer.gif", env_kwargs={"extra": 3})
    assert (video.steps, video.path.read_bytes()[:3]) == (10, b"GIF")


def test_an_id_that_only_this_process_has_registered_is_evaluated():
    gym.register("OnlyHere-v0", lambda: Toy(length=3), disable_env_checker=True)
    words = "env=gym", "env.id=OnlyHere-v0", "eval.episodes=1", "total_timesteps=10"
    assert record(rlx.train(*A2C, *words).path)["evaluation"] == 3


def test_a_run_gives_its_tables_its_score_and_a_policy_for_raw_observations():
    words = "env=pendulum", "algo=ppo", "algo.n_steps=128", "n_envs=2", "normalize.obs=true"
    run = rlx.train(*QUICK, *words, "algo.n_epochs=1", "total_timesteps=512", "eval.episodes=2")
    metrics, result = run.metrics(), run.evaluate()
    assert result.mean == record(run.path)["evaluation"] == pytest.approx(np.mean(result.returns))
    assert metrics.set_index("step")["eval/mean_reward"][512] == pytest.approx(result.mean)
    assert run.episodes().l.tolist() == [200, 200]

    raw, model = np.float32([0.5, -0.5, 6]), PPO.load(run.path / "model.zip")
    normalizer = VecNormalize.load(
        run.path / "vecnormalize.pkl", model._wrap_env(gym.make("Pendulum-v1"))
    )
    action, state = run.policy(checkpoint="best").predict(raw, deterministic=True)
    assert state is None
    assert action == model.predict(normalizer.normalize_obs(raw), deterministic=True)[0]
    assert action != model.predict(raw, deterministic=True)[0]

    script = (
        "import rlx, sys; run = rlx.load(sys.argv[1]); run.config, run.episodes(), run.metrics(); "
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run.path]).split() == [b"False"]


def test_episodes_have_columns_for_the_settings_that_differ():
    for seed, rate in (0, 0.001), (1, 0.01):
        rlx.train(*A2C, *toy(), f"seed={seed}", f"algo.learning_rate={rate}", "total_timesteps=40")
    episodes = rlx.load_episodes("outputs")
    settings = ["env", "algo", "seed", "algo.learning_rate"]
    assert list(episodes)[-4:] == settings
    assert episodes.groupby(settings, observed=True).size().to_dict() == {
        ("toy_envs:Toy-v0", "a2c", 0, 0.001): 4,
        ("toy_envs:Toy-v0", "a2c", 1, 0.01): 4,
    }


@pytest.mark.parametrize(
    ("words", "objects", "error", "message"),
    [
        (["algo=pp0"], {}, InputError, "Did you mean ppo"),
        (["algo=ppo seed=1"], {}, InputError, "several words"),
        (["seed=1,2"], {}, InputError, "in a loop"),
        (["-m"], {}, InputError, "in a loop"),
        (["env=pendulum"], {"env": Levels}, InputError, "Leave one out"),
        ([], {"env": Levels()}, InputError, "a class, or a function"),
        (["env.kwargs.levle=2"], {"env": Levels}, InputError, "do not fit Levels"),
        ([], {"callbacks": [user_code.Watcher]}, InputError, "an instance"),
        (["hardware.ranks=2"], {"callbacks": [user_code.Watcher()]}, InputError, "several ranks"),
        ([], {"callbacks": [user_code.Divides()]}, ZeroDivisionError, "division"),
    ],
)
def test_a_mistake_is_raised_and_leaves_no_folder(tmp_path, capfd, words, objects, error, message):
    with pytest.raises(error, match=message):
        rlx.train(*words, **objects)
    assert list(tmp_path.iterdir()) == []
    assert "Traceback" not in capfd.readouterr().err


def test_a_failure_is_raised_after_the_run_is_saved():
    with pytest.raises(DivergedError):
        rlx.train(*A2C, *toy(fault="huge_reward", at=50))
    assert rlx.load("outputs").state == "failed"
