"""Train on the applied tasks with nothing typed but the task and the budget, and score the result.

    python benchmarks/applied_scores.py [--algo NAME] [--steps N] [--tasks NAME...] [FOLDER]

Each run is one `rlx train` on one core, and the two recipes take turns. The script continues where
it was stopped. docs/learning.md has the results.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from applied import HELD_OUT, TASKS
from applied.scores import policy_return, score

import rlx
from rlx.system.resources import available_cores


def train(run: Path, words: list[str]) -> None:
    """Train a run unless it is done, and store the seconds that the whole command took."""
    if (timing := run.with_suffix(".json")).exists():
        return
    command = ["resume", str(run)] if run.exists() else ["train", *words, f"hydra.run.dir={run}"]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "rlx", *command],
        cwd=Path(__file__).parent,
        env=os.environ | {"RLX_CORES": "1"},
        check=True,
        capture_output=True,
    )
    timing.write_text(json.dumps(time.perf_counter() - start))


def cells(task: str, runs: list[Path]) -> str:
    """Return the median score, its range and the median seconds, as cells of a Markdown table."""
    scores = [score(TASKS[task], policy_return(TASKS[task], rlx.load(r).policy())) for r in runs]
    seconds = statistics.median(json.loads(run.with_suffix(".json").read_text()) for run in runs)
    spread = f"{min(scores):.2f} to {max(scores):.2f}"
    return f"{statistics.median(scores):.2f} ({spread}) | {seconds:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/applied"))
    parser.add_argument("--algo", help="by default none is typed")
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(HELD_OUT))
    parser.add_argument("--recipes", nargs="+", default=["rlx", "sb3"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(10, 15))
    options = parser.parse_args()

    def folder(task: str, seed: int, recipe: str) -> Path:
        name = f"{task}-{options.algo or 'default'}-{options.steps}-{recipe}-{seed}"
        return options.folder.absolute() / name

    def train_one(job: tuple[str, int, str]) -> None:
        task, seed, recipe = job
        words = [f"env=applied:{task}-v0", f"total_timesteps={options.steps}", f"seed={seed}"]
        words += [f"recipe={recipe}", *([f"algo={options.algo}"] if options.algo else [])]
        train(folder(*job), words)

    with ThreadPoolExecutor(available_cores()) as pool:
        list(pool.map(train_one, itertools.product(options.tasks, options.seeds, options.recipes)))
    print("| Task | Kind |" + "".join(f" `recipe={name}` | Seconds |" for name in options.recipes))
    print("|---|---|" + "--:|--:|" * len(options.recipes))
    for task in options.tasks:
        runs = (
            [folder(task, seed, recipe) for seed in options.seeds] for recipe in options.recipes
        )
        print(f"| {task} | {TASKS[task].kind} | {' | '.join(cells(task, each) for each in runs)} |")


if __name__ == "__main__":
    main()
