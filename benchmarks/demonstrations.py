"""Train on the applied tasks from their rules' demonstrations, and from nothing.

    python benchmarks/demonstrations.py [--algo NAME] [--steps N] [--tasks NAME...] [FOLDER]

A score of 1 is the rule's on the run's own evaluation episodes, and 0 is the best of random and
constant play. The script skips the runs that it has finished. docs/demonstrations.md has results.
"""

import argparse
import itertools
import json
import os
from pathlib import Path

from applied import HELD_OUT, TASKS
from applied.scores import anchors, mean_return

import rlx
from rlx.envs.seeding import evaluation_seed
from rlx.runs.folder import RunFolder
from rlx.runs.logs import read_evaluations

EPISODES, EVALUATIONS = 12, 16
NEAR = 0.95

Curve = dict[int, float]  # the score at each step


def curve(task: str, seed: int, with_demos: bool, options: argparse.Namespace) -> Curve:
    """Train a run unless it is done, and return the scores of its evaluations."""
    name = f"{task}-{options.algo or 'default'}-{options.steps}-{seed}"
    run = options.folder / f"{name}-{'demos' if with_demos else 'alone'}"
    if not run.exists():
        rlx.train(
            *(f"env=applied:{task}-v0", f"total_timesteps={options.steps}", f"seed={seed}"),
            *([f"algo={options.algo}"] if options.algo else []),
            *([f"demos.source=applied.rules.{task}"] if with_demos else []),
            *(f"eval.every={options.steps // EVALUATIONS}", f"eval.episodes={EPISODES}"),
            *(f"eval.n_envs={EPISODES}", "hardware.vec=inline", f"hydra.run.dir={run}"),
        )
    elif rlx.load(run).state != "finished":
        rlx.resume(run)
    first = evaluation_seed(seed, 0)
    one = mean_return(TASKS[task], TASKS[task].rule, range(first, first + EPISODES))
    zero = trivial_return(task, options.folder)
    return {e.step: (e.mean - zero) / (one - zero) for e in read_evaluations(RunFolder(run))}


def trivial_return(task: str, folder: Path) -> float:
    """Return the return that scores 0. It takes seconds to find, so it is stored."""
    if not (path := folder / f"{task}.json").exists():
        path.write_text(json.dumps(anchors(TASKS[task])[0]))
    return json.loads(path.read_text())


def progress(scores: Curve) -> list[str]:
    """Return the first steps with a score near the rule's and above it, and the final score."""
    near = [step for step, score in scores.items() if score >= NEAR]
    above = [step for step, score in scores.items() if score > 1]
    firsts = [f"{steps[0]:,}" if steps else "never" for steps in (near, above)]
    return [*firsts, f"{scores[max(scores)]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/demonstrations"))
    parser.add_argument("--algo", help="by default none is typed")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(HELD_OUT))
    parser.add_argument("--seeds", nargs="+", type=int, default=[10])
    parser.add_argument("--only-demos", action="store_true", help="skip training from nothing")
    options = parser.parse_args()
    os.environ["RLX_CORES"] = "1"

    columns = ["Task", "Seed", "At step 0", "Lowest", f"To {NEAR}", "Past 1", "Final"]
    columns += [] if options.only_demos else [f"Alone: to {NEAR}", "Past 1", "Final"]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for task, seed in itertools.product(options.tasks, options.seeds):
        scores = curve(task, seed, True, options)
        cells = [task, str(seed), f"{scores[0]:.2f}", f"{min(scores.values()):.2f}"]
        cells += progress(scores)
        cells += [] if options.only_demos else progress(curve(task, seed, False, options))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
