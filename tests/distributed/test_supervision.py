"""Hangs outside `step`, connections that fail, and faults that lie far apart."""

import signal
import threading
import time

import psutil
import pytest
from commands import checkpoint_steps, habit, has_saved_past, heartbeats, is_training, record, toy
from stable_baselines3 import A2C

from rlx.envs.vector.pool import FAILURE_MEMORY_STEPS
from rlx.system.clock import StallWatch

TWO = "hardware.ranks=2", "algo=a2c", "hardware.vec=inline"


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("place", "busy", "more"),
    [("reset", True, []), ("__init__", False, []), ("reset", False, ["gradients_per_update=2"])],
)
def test_a_rank_that_hangs_anywhere_is_named(train, run, place, busy, more):
    env = habit("Hanging", place=place, busy=busy)
    command = train(*env, *TWO, *more, "total_timesteps=200", "hardware.timeout=6")
    output = command.wait(1 if more else 0).stderr
    (line,) = [line for line in output.splitlines() if "has been stuck in" in line]
    assert line.startswith("warning: Rank 1 (pid ")
    assert busy or "stuck in hang_in (habits.py, line " in line
    assert more or record(run)["timesteps"] == 200


@pytest.mark.parametrize("place", ["__init__", "reset"])
@pytest.mark.long
def test_a_hang_in_a_runs_only_process_is_named(train, place):
    env = habit("Hanging", place=place, anywhere=True)
    command = train(*env, "algo=a2c", "hardware.vec=inline", "hardware.timeout=1")
    command.until(lambda: "stuck in hang_in (habits.py, line " in command.stderr)
    command.signal(signal.SIGTERM).wait(143)


def test_a_long_loop_of_short_calls_is_no_stall():
    """The loop poses as one of rlx's own. It makes many short calls, and then one long call."""
    scope = {"__name__": "rlx.some_loop"}
    exec("def loop(work, count):\n    for _ in range(count): work()", scope)
    watch, readings, done = StallWatch(), [], threading.Event()

    def poll():
        while not done.wait(0.02):
            readings.append(watch.poll())

    thread = threading.Thread(target=poll)
    thread.start()
    scope["loop"](lambda: time.sleep(0.01), 100)
    short, readings[:] = list(readings), []
    scope["loop"](lambda: time.sleep(1), 1)
    done.set()
    thread.join()
    assert max(seconds for seconds, _ in short) < 0.5 < max(readings)[0]
    assert max(readings)[1].startswith("<lambda> (test_supervision.py")


def test_an_interface_that_does_not_exist_is_refused(train, run):
    output = train(*TWO, GLOO_SOCKET_IFNAME="nosuch0").wait(2).stderr
    assert "GLOO_SOCKET_IFNAME names nosuch0" in output
    assert not run.exists()


@pytest.mark.cluster
@pytest.mark.parametrize("gradients", ["all", "2"])
def test_ranks_that_cannot_connect_give_the_cause_once(train, gradients):
    command = train(*TWO, f"gradients_per_update={gradients}", GLOO_DEVICE_TRANSPORT="nonsense")
    output = command.wait(1).stderr
    assert output.count("The ranks could not reach each other: ") == 1
    assert "Restarting" not in output


@pytest.mark.cluster
def test_only_faults_in_close_succession_count(train, run):
    keys = "n_envs=1", "algo.n_steps=500", "checkpoint.every=2000", "hardware.max_restarts=1"
    command = train(*toy(length=100), *TWO, *keys)
    for gap in 0, 2 * FAILURE_MEMORY_STEPS:
        reached = max(checkpoint_steps(run), default=0) + 2000
        command.until(lambda at=reached + gap: has_saved_past(run, at) and is_training(run))
        restarts = command.stderr.count("Restarting")
        psutil.Process(heartbeats(run)[1].pid).kill()
        command.until(lambda before=restarts: command.stderr.count("Restarting") > before)
    assert command.stderr.count("Restarting all ranks (1 of at most 1)") == 2
    command.signal(signal.SIGTERM).wait(143)


@pytest.mark.cluster
@pytest.mark.parametrize("gradients", ["all", "2"])
def test_buffers_reach_the_saved_model_and_frozen_weights_stay(train, run, gradients):
    keys = "features_extractor_class=torch_habits.NormedExtractor", "optimizer_class=AdamW"
    keys = *(f"algo.policy_kwargs.{key}" for key in keys), f"gradients_per_update={gradients}"
    env = *habit("Base"), "env.wrappers=[NormalizeObservation]"
    train(*env, *TWO, *keys, "algo.learning_rate=0.1", "total_timesteps=1000").wait()
    extractor = A2C.load(run / "model.zip").policy.features_extractor
    assert (extractor.gain.item(), extractor.unused.item()) == (1, 1)
    assert extractor.norm.running_mean.numpy() == pytest.approx([5] * 4, abs=1)
    assert (run / "env_state.pkl").exists()
