import re
import signal

import numpy as np
import psutil
import pytest
from commands import (
    all_end,
    all_rows,
    checkpoint_steps,
    heartbeats,
    is_training,
    record,
    rows,
    scalars,
    toy,
)


@pytest.mark.long
def test_a3c_learns_cartpole_on_two_workers_across_a_stop(train, start, run):
    command = train("algo=a3c", "hardware.ranks=2", "total_timesteps=50000")
    children = command.until(lambda: is_training(run)).descendants()
    command.signal(signal.SIGTERM).wait(143)
    assert len(checkpoint_steps(run)) == 1
    assert all_end(children)
    assert "not exact" in start("resume", run).wait().stderr

    scores = [score for score, _, _ in sorted(all_rows(run), key=lambda row: row[2])]
    # A random policy scores 22.
    assert max(sum(scores[end - 50 : end]) / 50 for end in range(50, len(scores))) > 150
    assert sum(scores) <= record(run)["timesteps"] + 80
    staleness = [value for _, value in scalars(run / "tensorboard")["server/staleness"]]
    assert max(staleness) >= 1


@pytest.mark.long
def test_a_straggler_holds_nobody_up_and_its_stale_gradients_are_dropped(train, run):
    overrides = *toy("Straggler", delay=0.1), "algo=ba3c", "n_envs=1", "hardware.ranks=3"
    command = train(*overrides, "gradients_per_update=2", "total_timesteps=10_000_000")

    def own_steps():
        return np.array([heartbeats(run)[rank].own_steps for rank in range(3)])

    # Ranks start in any order, so only what follows the last one's start is counted.
    command.until(lambda: is_training(run, 3))
    before, rollout = own_steps(), record(run)["config"]["algo"]["n_steps"]
    command.until(lambda: own_steps()[0] > before[0] + 2 * rollout)
    steps = own_steps() - before
    command.signal(signal.SIGTERM).wait(143)
    # In step with the others it would have taken a third of them.
    assert steps[0] < 0.1 * sum(steps)
    assert int(re.search(r"(\d+) dropped as staler than 8", command.stderr)[1]) > 0


@pytest.mark.long
def test_a_worker_that_misses_the_whole_run_is_named_with_a_way_to_wait_for_it(train, tmp_path):
    keys = "algo=a3c", "n_envs=1", "algo.n_steps=10", "hardware.ranks=2", "total_timesteps=100"
    said = train(*toy("Straggler", start_delay=300), *keys).wait().stderr
    assert "before a gradient came from rank 0. gradients_per_update=2 waits" in said

    run = tmp_path / "waiting"
    late = *toy("Straggler", start_delay=3), "gradients_per_update=2"
    assert "before a gradient" not in train(*late, *keys, into=run).wait().stderr
    assert [len(each) for each in rows(run).values()] == [5, 5]


@pytest.mark.cluster
def test_training_goes_on_while_k_workers_remain(train, run):
    overrides = *toy(), "algo=a2c", "hardware.ranks=3", "gradients_per_update=2"
    command = train(*overrides, "hardware.timeout=8").until(lambda: is_training(run, 3))
    workers = [psutil.Process(heartbeats(run)[rank].pid) for rank in range(3)]
    workers[0].suspend()
    command.until(lambda: re.search(r"Rank 0 \(pid \d+ on .*frozen", command.stderr))
    assert all_end(workers[:1])
    reached = heartbeats(run)[3].steps
    command.until(lambda: heartbeats(run)[3].steps > reached + 100)

    workers[2].kill()
    command.wait(1)
    assert "Only 1 worker(s) remain" in command.stderr
    assert record(run)["state"] == "failed"
    assert checkpoint_steps(run)[-1] > 0
