"""Compares rlx tune with plain Optuna at an equal number of environment steps.

    python benchmarks/tuning.py [FOLDER] [--tasks NAME ...] [--searches 3]

Both use the shipped space and Optuna's TPE sampler. Plain Optuna trains every trial to the end and
takes the best. It gets all the steps that rlx tune took, those on fresh seeds included. Both
winners, and SB3's defaults, are then scored on seeds that neither has seen. If the script is
stopped, running it again continues where it left off.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

TASKS = {
    "a2c-CartPole-v1": ("env.id=CartPole-v1", "algo=a2c", "n_envs=4", "total_timesteps=9000"),
    "ppo-Pendulum-v1": ("env.id=Pendulum-v1", "algo=ppo", "n_envs=2", "total_timesteps=27000"),
    "dqn-CartPole-v1": ("env.id=CartPole-v1", "algo=dqn", "total_timesteps=10800"),
}
COMMON = "env=gym", "recipe=sb3", "hardware.vec=inline", "hardware.threads=1", "parallel=auto"
TEST_SEEDS = "seed=1001,1002,1003,1004,1005"
PLAIN = "tune.rungs=1", "tune.finalists=1", "tune.seeds=0"


def rlx(folder: Path, *words: str) -> str:
    """Run or resume a search or a sweep, and return the last line that it printed."""
    if (folder / "sweep.json").exists():
        words = "resume", str(folder)
    else:
        words = *words, f"hydra.sweep.dir={folder}"
    command = [sys.executable, "-m", "rlx", *words]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()[-1]


def records(folder: Path) -> list[dict]:
    files = [file for file in folder.rglob("run.json") if "checkpoints" not in file.parts]
    return [json.loads(file.read_text()) for file in files]


def test_score(folder: Path, words: list[str]) -> str:
    """Return the mean and standard deviation of some settings' evaluations on the test seeds."""
    rlx(folder, "train", "-m", *words, "parallel=auto", TEST_SEEDS)
    scores = [record["evaluation"] for record in records(folder)]
    return f"{statistics.mean(scores):.0f} ± {statistics.stdev(scores):.0f}"


def compare(folder: Path, words: list[str]) -> list[str]:
    """Run one search with each method, and return the cells of its row in the table."""
    tuned = rlx(folder / "tune", "tune", *words)
    runs = records(folder / "tune")
    steps = sum(record["timesteps"] for record in runs)
    trials = round(steps / runs[0]["total_timesteps"])
    plain = rlx(folder / "plain", "tune", *words, *PLAIN, f"tune.trials={trials}")
    plain_runs = records(folder / "plain")
    return [
        f"{steps / 1e3:,.0f}k / {sum(record['timesteps'] for record in plain_runs) / 1e3:,.0f}k",
        test_score(folder / "tune-test", shlex.split(tuned)[2:]),
        test_score(folder / "plain-test", shlex.split(plain)[2:]),
        f"{max(record['evaluation'] or -1e9 for record in plain_runs):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/tuning"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--searches", type=int, default=3)
    options = parser.parse_args()
    print("| Task | Seed | Defaults | Steps of each | rlx tune | Plain Optuna | Its best trial |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for seed in range(0, 100 * options.searches, 100):
        for task in options.tasks:
            folder, words = options.folder / task, [*COMMON, *TASKS[task]]
            defaults = test_score(folder / "defaults", words)
            cells = compare(folder / str(seed), [*words, f"seed={seed}"])
            print(f"| {' | '.join([task, str(seed), defaults, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
