"""Opt-in: pytest -m slow -s tests/training/test_soak.py"""

import contextlib
import random
import signal
import time

import pytest
from commands import assert_same_run, checkpoint_steps, record, wait_for

KILLS_EACH = 20
# The overrides, the budget and the checkpoint interval.
RUNS = {
    "a2c": ("env=breakout n_envs=2", 6_000, 100),
    "ppo": ("env=hopper n_envs=2 hardware.vec=process algo.n_steps=64", 20_000, 256),
    "dqn": ("env=cartpole algo.buffer_size=5000", 30_000, 512),
    "sac": (
        "env=hopper algo.learning_starts=100 algo.batch_size=32 algo.buffer_size=999",
        4_000,
        60,
    ),
    "td3": ("env=pendulum algo.learning_starts=100 algo.batch_size=32", 4_000, 60),
}


@pytest.mark.slow
@pytest.mark.parametrize("algo", RUNS)
def test_kills_at_random_moments_change_nothing(train, start, run, tmp_path, algo):
    keys, total, every = RUNS[algo]
    overrides = f"algo={algo}", *keys.split(), f"total_timesteps={total}"
    train(*overrides, "checkpoint.every=0", into=tmp_path / "reference").wait()
    seconds_a_save = record(tmp_path / "reference")["elapsed"] * every / total
    moments, during_a_save = random.Random(algo), 0

    def is_saving():
        return any(run.glob("checkpoints/.partial-*"))

    command = train(*overrides, f"checkpoint.every={every}")
    command.until(lambda: (run / "run.json").exists())
    for _ in range(KILLS_EACH):
        moment = moments.choice(["starting", "training", "training", "saving", "saving"])
        if moment == "starting":
            time.sleep(moments.uniform(0, 0.6))
        else:
            before = checkpoint_steps(run)[-1:]
            command.until(lambda before=before: checkpoint_steps(run)[-1:] != before)
            time.sleep(moments.uniform(0, seconds_a_save))
        if moment == "saving":
            with contextlib.suppress(AssertionError):
                wait_for(is_saving, 5)
        command.signal(signal.SIGKILL).wait(-9)
        during_a_save += is_saving()
        assert "not exact" not in command.stderr
        command = start("resume", run)
    command.wait()
    assert_same_run(run, tmp_path / "reference")
    assert during_a_save > 0
    print(f"\n{algo}: {KILLS_EACH} kills, {during_a_save} of them during a save; identical")
