import re

import numpy as np
import pytest
from commands import all_rows, checkpoint_steps, has_episodes, record, toy, weights

WORKERS = "algo=a2c", "n_envs=4", "hardware.vec=process", "hardware.workers=2"


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("raise", r"raised:\nTraceback(?s:.*)toy_envs.py(?s:.*)ZeroDivisionError: the toy broke"),
        ("segfault", "was killed by SIGSEGV"),
        ("hang", "was silent for 2 s"),
    ],
)
def test_a_failed_worker_is_named_and_replaced(train, run, tmp_path, fault, named):
    once = tmp_path / "once"
    once.touch()
    overrides = *toy(fault=fault, at=25, once=once), "hardware.timeout=2", "total_timesteps=400"
    command = train(*overrides, *WORKERS).wait()
    assert re.search(rf"The worker of environments (0-1|2-3) \(pid \d+\) {named}", command.stderr)
    # Two environments lose the five steps of their broken episodes.
    assert all_rows(run, ("r", "l")) == [(10, 10)] * (2 * 10 + 2 * 9)
    assert [each["kind"] for each in record(run)["incidents"]] == ["worker"]


@pytest.mark.parametrize(("action", "named"), [("kill", "SIGKILL"), ("suspend", "silent")])
@pytest.mark.long
def test_a_worker_killed_or_frozen_from_outside_is_replaced(train, run, action, named):
    command = train(*toy(delay=0.002), *WORKERS, "hardware.timeout=2", "total_timesteps=1200")
    worker = command.until(lambda: has_episodes(run)).descendants("rlx.envs.vector.workers")[0]
    getattr(worker, action)()
    assert re.search(rf"\(pid {worker.pid}\) .*{named}", command.wait().stderr)
    assert set(all_rows(run, ("r", "l"))) == {(10, 10)}
    assert not worker.is_running()


@pytest.mark.parametrize("vec", ["inline", "process"])
def test_repeated_failures_end_the_run_with_a_checkpoint_and_the_users_traceback(train, run, vec):
    command = train(*toy(fault="raise", at=35), "algo=a2c", f"hardware.vec={vec}").wait(1)
    last_error = command.stderr.split("error: ")[-1]
    assert command.stderr.count('raise ZeroDivisionError("the toy broke")') == 1
    assert "as above: ZeroDivisionError: the toy broke" in last_error
    assert "failed 4 times" in last_error
    assert record(run)["state"] == "failed"
    assert checkpoint_steps(run)[-1] > 35


@pytest.mark.parametrize(
    ("fault", "overrides", "cause"),
    [
        ("nan_observation", "algo=a2c normalize.obs=true", "NaN or infinite observation"),
        ("infinite_reward", "algo=dqn", "NaN or infinite reward"),
        ("huge_reward", "algo=a2c", "Training diverged"),
        ("huge_reward", "algo=ppo algo.n_steps=64 fast=false", "Training diverged"),
    ],
)
def test_what_is_not_finite_ends_the_run_with_a_finite_checkpoint(
    train, run, fault, overrides, cause
):
    command = train(*toy(fault=fault, at=300), *overrides.split()).wait(1)
    assert cause in command.stderr
    assert "Traceback" not in command.stderr
    assert record(run)["state"] == "failed"
    assert 0 < checkpoint_steps(run)[-1] < 300
    assert all(np.isfinite(np.frombuffer(each, np.float32)).all() for each in weights(run).values())


def test_an_environment_that_hangs_inline_is_not_silent(train):
    overrides = *toy(fault="hang", at=20), "algo=a2c", "hardware.vec=inline", "hardware.timeout=1"
    command = train(*overrides)
    command.until(lambda: "With hardware.vec=process, rlx replaces" in command.stderr)
