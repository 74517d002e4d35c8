"""Train with only env and algo set, and compare the scores with RL Zoo's published ones.

    python benchmarks/zoo_scores.py [FOLDER] [--rows ppo-Acrobot-v1 ...] [--seeds 0 ...] [--stock]

It takes several hours on one core, and continues where it was stopped. It needs Box2D, minigrid
and panda-gym. With --stock, a plain SB3 script trains on the Zoo's values instead.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

EPISODES = 100


class Row(NamedTuple):
    """A task, with the mean and the standard deviation in the Zoo's benchmark.md."""

    algo: str
    env: str
    mean: float | None
    std: float = 0.0
    seeds: int = 3

    @property
    def name(self) -> str:
        return f"{self.algo}-{self.env}"

    @property
    def target(self) -> float | None:
        """The score to reach: the Zoo's mean, less one deviation or 10%, whichever is more."""
        return None if self.mean is None else self.mean - max(self.std, abs(self.mean) / 10)


ROWS = [
    Row("ppo", "Acrobot-v1", -73.5, 18.2),
    Row("ppo", "LunarLander-v3", 242.1, 31.8),
    Row("ppo", "MiniGrid-DoorKey-5x5-v0", 0.964, 0.006),
    Row("ppo", "Hopper-v5", 2410, 10, seeds=5),
    Row("ppo", "Walker2d-v5", 3479, 822, seeds=1),
    Row("ppo", "MountainCarContinuous-v0", 88.3, 2.6, seeds=10),
    Row("a2c", "CartPole-v1", 500, seeds=10),
    Row("dqn", "CartPole-v1", 500, seeds=10),
    Row("dqn", "MountainCar-v0", -100.8, 9.9, seeds=10),
    Row("qrdqn", "CartPole-v1", 500, seeds=10),
    Row("trpo", "Pendulum-v1", -174.6, 127.6),
    Row("tqc", "Pendulum-v1", -151.3, 87.9),
    Row("ddpg", "Pendulum-v1", -152.1, 94.3),
    Row("sac", "MountainCarContinuous-v0", 94.7, 1.1),
    Row("recurrent_ppo", "CartPoleNoVel-v1", 500),
    Row("tqc", "PandaReach-v3", None, seeds=1),  # with HER
]


def rlx(*words: object) -> str:
    """Run a command, and return what it printed."""
    command = [sys.executable, "-m", "rlx", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def score(row: Row, seed: int, folder: Path, stock: bool) -> dict:
    """Return the final policy's evaluation. Train it first, unless a result is stored."""
    run = folder / row.name / (f"stock-{seed}" if stock else str(seed))
    result, keys = run.with_suffix(".json"), (f"env={row.env}", f"algo={row.algo}")
    if not result.exists():
        if stock:
            script = Path(__file__).with_name("zoo_stock.py")
            subprocess.run([sys.executable, script, run, *keys, f"seed={seed}"], check=True)
            policy = [run / "model.zip", keys[0], keys[1], f"seed={seed}"]
        else:
            start = ["train", *keys, f"seed={seed}", f"hydra.run.dir={run}"]
            rlx(*(["resume", run] if run.exists() else start))
            policy = [run]
        result.write_text(rlx("eval", *policy, f"episodes={EPISODES}", "json=true"))
    return json.loads(result.read_text())


def line(row: Row, results: list[dict]) -> str:
    """Return a row of the Markdown table."""
    digits = 3 if row.mean is not None and abs(row.mean) < 1 else 1
    median = statistics.median(result["mean"] for result in results)
    each_seed = ", ".join(
        f"{result['mean']:.{digits}f}"
        + ("" if result["success_rate"] is None else f" ({result['success_rate']:.0%} success)")
        for result in results
    )
    zoo = ["", "", ""]
    if row.target is not None:
        verdict = "met" if median >= row.target else "**missed**"
        zoo = [f"{row.mean:g} ± {row.std:g}", f"{row.target:.{digits}f}", verdict]
    return f"| {' | '.join([row.algo, row.env, each_seed, f'{median:.{digits}f}', *zoo])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/zoo-scores"))
    parser.add_argument("--rows", nargs="+", choices=[row.name for row in ROWS])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(10))
    parser.add_argument("--stock", action="store_true")
    options = parser.parse_args()
    rows = [row for row in ROWS if row.name in (options.rows or [row.name])]
    results: dict[Row, list[dict]] = {row: [] for row in rows}
    # One seed of every row comes first, so that a fault shows early.
    for seed in options.seeds:
        for row in [row for row in rows if seed < row.seeds]:
            results[row].append(score(row, seed, options.folder, options.stock))
    print("| Algorithm | Task | Each seed | Median | RL Zoo | Target | |")
    print("|---|---|---|--:|--:|--:|---|")
    for row in filter(results.get, rows):
        print(line(row, results[row]))


if __name__ == "__main__":
    main()
