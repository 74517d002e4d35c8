"""Compare rlx tune with plain Optuna on live searches, at an equal number of steps.

    python benchmarks/tuning.py [FOLDER] [--tasks NAME...] [--seeds N...] [--runs 50]

Both search the shipped space. rlx tune spends a part of its runs on the verdict. Plain Optuna
spends all of them on TPE's trials, each on one seed and to the end, and takes the best. Both
winners and the defaults are then trained on seeds that no search has seen, and get the applied
tasks' score. The script continues where it was stopped. docs/tuning.md has the results.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import applied
import optuna
from applied.scores import policy_return, score

import rlx
from rlx.errors import RlxError
from rlx.runs.folder import SweepFolder
from rlx.runs.sweep import read_sweep
from rlx.sweeps.search_space import dimension
from rlx.system.resources import available_cores

# The budgets are small enough for the recipe to fall short of each task's rule.
TASKS = {
    "Hover": ("algo=ppo", "total_timesteps=16384"),
    "Depot": ("algo=a2c", "total_timesteps=8192"),
    "Stockroom": ("algo=dqn", "total_timesteps=2048"),
}
TEST_SEEDS = range(5001, 5006)


def words_of(task: str) -> list[str]:
    return [f"env=applied:{task}-v0", *TASKS[task], "hardware.vec=inline", "eval.n_envs=10"]


def train(task: str, words: list[str], measure: Callable[[rlx.Run], float]) -> float:
    """Train a run that is not kept, and return what `measure` says of it."""
    with tempfile.TemporaryDirectory() as folder:
        where = f"hydra.run.dir={folder}/run"
        return measure(rlx.train(*words_of(task), *words, "eval.every=0", where))


def test_score(task: str, words: list[str]) -> float:
    """Return the mean score of some settings on the test seeds."""
    env = applied.TASKS[task]

    def measure(run: rlx.Run) -> float:
        return score(env, policy_return(env, run.policy()))

    words = [*words, "eval.episodes=0"]
    return statistics.fmean(train(task, [*words, f"seed={seed}"], measure) for seed in TEST_SEEDS)


def plain_optuna(task: str, space: dict[str, str], seed: int, runs: int) -> list[str]:
    """Return the best of TPE's trials. It is told that each key's values have an order."""
    choices = {key: dimension(key, text).values for key, text in space.items()}

    def words(indices: dict[str, int]) -> list[str]:
        return [f"{key}={choices[key][index]}" for key, index in indices.items()]

    def objective(trial: optuna.Trial) -> float:
        indices = {key: trial.suggest_int(key, 0, len(each) - 1) for key, each in choices.items()}
        return train(task, [*words(indices), f"seed={seed}"], last_evaluation)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=runs, catch=RlxError)
    return words(study.best_params)


def last_evaluation(run: rlx.Run) -> float:
    return json.loads((run.path / "run.json").read_text())["evaluation"]


def compare(folder: Path, runs: int, job: tuple[str, int | None]) -> dict:
    """Return the results of both searches from one seed, or without a seed that of the defaults."""
    task, seed = job
    path = folder / f"{task}-{'defaults' if seed is None else seed}"
    if (stored := path.with_suffix(".json")).exists():
        return json.loads(stored.read_text())
    os.environ["RLX_CORES"] = "1"
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if seed is None:
            result = {"defaults": test_score(task, [])}
        else:
            keys = f"seed={seed}", f"tune.runs={runs}", f"hydra.sweep.dir={path}"
            found = rlx.resume_sweep(path) if path.exists() else rlx.tune(*words_of(task), *keys)
            record = read_sweep(SweepFolder(path)).search
            result = {
                "rlx": test_score(task, record.trial_in(record.winner).overrides),
                "plain": test_score(task, plain_optuna(task, record.space, seed, runs)),
                "verdict": {True: "better", False: "no better", None: "unsure"}[
                    found.beats_defaults
                ],
            }
    stored.write_text(json.dumps(result))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/tuning"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 100, 200])
    parser.add_argument("--runs", type=int, default=50)
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(Path(__file__).parent)  # A search's jobs import `applied` from where it began.
    jobs = list(itertools.product(options.tasks, [None, *options.seeds]))
    with ProcessPoolExecutor(available_cores()) as pool:
        results = dict(
            zip(jobs, pool.map(functools.partial(compare, folder, options.runs), jobs), strict=True)
        )

    print("| Task | Defaults | `rlx tune` | Plain Optuna | Verdicts |\n|---|--:|---|---|---|")
    for task in options.tasks:
        searches = [results[task, seed] for seed in options.seeds]
        cells = [task, f"{results[task, None]['defaults']:.2f}"]
        for name in "rlx", "plain":
            scores = [search[name] for search in searches]
            each = ", ".join(f"{value:.2f}" for value in scores)
            cells.append(f"{statistics.fmean(scores):.2f} ({each})")
        cells.append(", ".join(search["verdict"] for search in searches))
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
