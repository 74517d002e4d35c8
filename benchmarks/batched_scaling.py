"""How time and memory grow with a batched simulator's size, and where the time goes.

Each row is PPO on the drones of speed/own_environments.py, in a process of its own. The rows take
turns, and each shows its mean. "Other" is all time outside the simulator and the networks. It
includes one checkpoint, which is the share that the recipe gives a run of 21 million steps.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, STEPS = 2, 2_100_000
ROWS = {
    "1,024 copies": (1024, []),
    "10,240 copies": (10_240, []),
    "1,024 copies, NEXT_STEP": (1024, ["env.kwargs.mode=NextStep"]),
    "10,240 copies, episodes of 2 steps": (10_240, ["env.kwargs.limit=2"]),
}


def measure(copies, words):
    """Train, and return the figures of one row."""
    from speed.own_environments import Swarm

    import rlx
    from rlx.algorithms.cpu.networks.policies import ActorCritic
    from rlx.algorithms.cpu.on_policy import FastOnPolicyAgent
    from rlx.training.envs import EpisodeLog
    from rlx.training.trainer import Trainer

    seconds = dict.fromkeys(["all", "simulator", "networks", "logging"], 0.0)
    for owner, method, part in [
        (Trainer, "train", "all"),
        (Swarm, "step", "simulator"),
        (EpisodeLog, "add", "logging"),
        (ActorCritic, "sample_actions", "networks"),
        (ActorCritic, "predict_values", "networks"),
        (FastOnPolicyAgent, "_evaluate_steps", "networks"),
        (FastOnPolicyAgent, "train", "networks"),
    ]:
        setattr(owner, method, timed(getattr(owner, method), seconds, part))
    with tempfile.TemporaryDirectory() as folder:
        run = rlx.train(
            *("env=speed.own_environments:Swarm-v0", f"n_envs={copies}", "algo.n_steps=16"),
            *("algo.batch_size=2048", f"total_timesteps={STEPS}", "checkpoint.every=0"),
            *("eval.episodes=0", f"hydra.run.dir={folder}/run", *words),
        )
        record = json.loads((run.path / "run.json").read_text())
    whole = seconds.pop("all")
    return {
        "µs a step": 1e6 * whole / record["timesteps"],
        "Simulator, %": 100 * seconds["simulator"] / whole,
        "Other, %": 100 - 100 * (seconds["simulator"] + seconds["networks"]) / whole,
        "Of that, logging": 100 * seconds["logging"] / whole,
        "Thousand episodes": record["episodes"] / 1e3,
        "Peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def timed(function, seconds, part):
    def call(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[part] += time.perf_counter() - start
        return result

    return call


def in_new_process(row):
    command = [sys.executable, Path(__file__).name, row]
    output = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, check=True)
    return json.loads(output.stdout.splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(*ROWS[sys.argv[1]])))
        sys.exit()
    rounds = [{row: in_new_process(row) for row in ROWS} for _ in range(ROUNDS)]
    columns = list(next(iter(rounds[0].values())))
    print("| Simulator |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for row in ROWS:
        means = (statistics.mean(one[row][column] for one in rounds) for column in columns)
        print(f"| {row} |", " | ".join(f"{value:,.1f}" for value in means), "|")
