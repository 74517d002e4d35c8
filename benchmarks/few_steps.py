"""Compare algorithms at equal steps, and record what each one costs.

    python benchmarks/few_steps.py SUITE... [--tasks ID...] [--algos NAME...] [--seeds N...]
    python benchmarks/few_steps.py walker ant applied classic --figure docs/few-steps.png

Each run is one `rlx train` on one core. Its cost is the processor time of the whole command. The
script continues where it was stopped. docs/learning.md has the results.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from applied import TASKS
from applied.scores import policy_return, score

import rlx
from rlx.system.resources import available_cores

# The returns of random play, and of TD3 after a million steps, on the v4 tasks. They are from
# Fujimoto et al. (2025), arXiv 2501.16142.
MUJOCO_ANCHORS = {
    "Ant-v5": (-70, 3_942),
    "HalfCheetah-v5": (-289, 10_574),
    "Hopper-v5": (19, 3_226),
    "Walker2d-v5": (3, 3_946),
}
# Roughly that of random play, and the score at which Gymnasium counts the task as solved.
CLASSIC_ANCHORS = {
    "CartPole-v1": (22, 475),
    "Acrobot-v1": (-499, -100),
    "LunarLander-v3": (-180, 200),
}
EVALUATIONS = 6


class Suite(NamedTuple):
    title: str
    tasks: list[str]
    steps: int
    algos: dict[str, list[str]]  # the words of each contestant, besides algo=


# RL Zoo's warm-up of up to 10,000 steps is meant for a million steps, and would handicap these.
WARM_UP = "algo.learning_starts=1000"
MUJOCO_ALGOS = {
    "sac": [WARM_UP],
    "xqc": [],
    "crossq": [WARM_UP, "algo.policy_kwargs.net_arch={pi:[256,256],qf:[256,256]}"],
}
SUITES = {
    "walker": Suite("Walker2d", ["Walker2d-v5"], 30_000, MUJOCO_ALGOS),
    "ant": Suite("Ant", ["Ant-v5"], 30_000, MUJOCO_ALGOS),
    "applied": Suite(
        "Applied tasks",
        [f"applied:{name}-v0" for name in ("Mixer", "Hover", "Depot", "Currency", "Antenna")],
        30_000,
        {"sac": [], "xqc": []},
    ),
    "classic": Suite("Discrete control", list(CLASSIC_ANCHORS), 30_000, {"dqn": [], "rainbow": []}),
    "atari": Suite("Atari", ["pacman"], 100_000, {"rainbow": ["eval.episodes=30"]}),
}


class Result(NamedTuple):
    """One finished run."""

    final_return: float
    curve: "pd.Series[float]"  # the evaluations' scaled scores, by step
    seconds: float


def train(run: Path, words: list[str]) -> None:
    """Train a run unless it is done, and store the processor time that the command took."""
    if (timing := run.with_suffix(".json")).exists():
        return
    if run.exists():
        raise SystemExit(f"{run} was interrupted, so its time is unknown. Delete it.")
    process = subprocess.Popen(
        [sys.executable, "-m", "rlx", "train", *words, f"hydra.run.dir={run}"],
        cwd=Path(__file__).parent,
        env=os.environ | {"RLX_CORES": "1"},
        stderr=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: rlx train {' '.join(words)}")
    timing.write_text(json.dumps(usage.ru_utime + usage.ru_stime))


def applied_task(task: str) -> type | None:
    return TASKS.get(task.removeprefix("applied:").removesuffix("-v0"))


def scaling(task: str) -> Callable[[float], float]:
    """Return the function from a task's returns to its scaled scores."""
    if applied := applied_task(task):
        return functools.partial(score, applied)
    zero, one = (MUJOCO_ANCHORS | CLASSIC_ANCHORS).get(task, (0, 1))
    return lambda value: (value - zero) / (one - zero)


def read(task: str, run: Path) -> Result:
    returns = pd.read_csv(run / "evaluations.csv", index_col="step")["mean"]
    final_return = returns.iloc[-1]
    if applied := applied_task(task):  # Its scale holds only on its own 100 episodes.
        final_return = policy_return(applied, rlx.load(run).policy())
    seconds = json.loads(run.with_suffix(".json").read_text())
    return Result(final_return, returns.map(scaling(task)), seconds)


def print_table(results: dict[tuple[str, str], list[Result]]) -> None:
    print("| Task | Algorithm | Return of each seed | Scaled | Minutes |\n|---|---|---|--:|--:|")
    for (task, algo), runs in results.items():
        returns = [run.final_return for run in runs]
        each = "; ".join(f"{value:,.0f}" for value in returns)
        scaled = scaling(task)(statistics.fmean(returns))
        minutes = statistics.median(run.seconds for run in runs) / 60
        print(f"| {task} | {algo} | {each} | {scaled:.2f} | {minutes:.1f} |")


def draw(results: dict[str, dict[tuple[str, str], list[Result]]], path: Path) -> None:
    """Draw each suite's mean scaled score: against steps above, and against minutes below."""
    import matplotlib.pyplot as plt

    size = 3.2 * len(results), 5.6
    figure, axes = plt.subplots(2, len(results), figsize=size, sharey="col", squeeze=False)
    for (name, suite_results), (by_steps, by_minutes) in zip(results.items(), axes.T, strict=True):
        suite = SUITES[name]
        shares = np.arange(1, EVALUATIONS + 1) / EVALUATIONS
        for algo in suite.algos:
            runs = [run for key, each in suite_results.items() if key[1] == algo for run in each]
            if not runs:
                continue
            curves = [np.interp(shares * suite.steps, run.curve.index, run.curve) for run in runs]
            minutes = statistics.fmean(run.seconds for run in runs) / 60
            by_steps.plot(shares * suite.steps, np.mean(curves, axis=0), ".-", label=algo)
            by_minutes.plot(shares * minutes, np.mean(curves, axis=0), ".-")
        by_steps.set(title=suite.title, xlabel="steps", ylabel="scaled score", xlim=(0, None))
        by_minutes.set(xlabel="minutes of one core", ylabel="scaled score", xlim=(0, None))
        by_steps.legend()
    figure.tight_layout()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--folder", type=Path, default=Path("outputs/few-steps"))
    parser.add_argument("--tasks", nargs="+", help="in place of the suite's own")
    parser.add_argument("--algos", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--set", nargs="+", default=[], help="more key=value words for each run")
    parser.add_argument("--figure", type=Path)
    parser.add_argument("--no-training", action="store_true", help="show only what is finished")
    options = parser.parse_args()

    def run_one(suite: Suite, job: tuple[str, str, int]) -> Path:
        task, algo, seed = job
        run = options.folder.absolute() / f"{task.removeprefix('applied:')}-{algo}-{seed}"
        words = [f"env={task}", f"algo={algo}", f"seed={seed}", f"total_timesteps={suite.steps}"]
        words += [f"eval.every={suite.steps // EVALUATIONS}", *suite.algos[algo], *options.set]
        if not options.no_training:
            train(run, words)
        return run

    results: dict[str, dict[tuple[str, str], list[Result]]] = {}
    for name in options.suites:
        suite, results[name] = SUITES[name], {}
        algos = [algo for algo in suite.algos if algo in (options.algos or suite.algos)]
        jobs = list(itertools.product(options.tasks or suite.tasks, algos, options.seeds))
        with ThreadPoolExecutor(available_cores()) as pool:
            runs = list(pool.map(functools.partial(run_one, suite), jobs))
        for (task, algo, _), run in zip(jobs, runs, strict=True):
            if run.with_suffix(".json").exists():
                results[name].setdefault((task, algo), []).append(read(task, run))
        print_table(results[name])
    if options.figure:
        draw(results, options.figure)


if __name__ == "__main__":
    main()
