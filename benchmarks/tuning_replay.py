"""Replay searches on tables of real learning curves: plain search against rlx's scheduler.

    python benchmarks/tuning_replay.py FOLDER [--runs 50] [--repeats 100]

FOLDER has an .npz file for each task, with these arrays:

    scores    (setting, seed, evaluation). The evaluations are evenly spaced. NaN is a failed run.
    settings  (setting, key). Categories are numbered, and NaN is a key that does not apply.

A repeat shuffles the settings and the seeds. A search may use six seeds, and spends `--runs` full
runs. Its winner is scored by its final evaluations on the other seeds. On each table, 0 is the
median setting and 1 the best, with NaN as the table's lowest score. The last line is JSON, with the
means over the tables. docs/tuning.md has the results.
"""

import argparse
import functools
import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from rlx.config.sweeps import TuneConfig
from rlx.runs.sweep import is_in_window
from rlx.sweeps.scheduler import Plan, Scheduler, smoothed
from rlx.sweeps.search_budget import rung_steps
from rlx.system.resources import available_cores

SEARCH_SEEDS = 6


def plain_search(scores: np.ndarray, settings: np.ndarray, runs: int) -> int:
    """Train a setting with each run, on one seed and to the end. Return the best."""
    return int(np.nan_to_num(scores[:runs, 0, -1], nan=-np.inf).argmax())


def rlx_search(scores: np.ndarray, settings: np.ndarray, runs: int) -> int:
    """Carry out the orders of the scheduler that `rlx tune` uses. Return its winner."""
    defaults, total = TuneConfig(), scores.shape[-1]  # Steps are counted in evaluations.
    rungs = rung_steps(total, defaults.rungs, defaults.reduction)
    plan = Plan([rung / total for rung in rungs], defaults.reduction, runs, seeds=SEARCH_SEEDS)
    windows = [[n - 1 for n in range(1, end + 1) if is_in_window(n, end, total)] for end in rungs]
    scheduler, trained = Scheduler(plan, settings), {}
    while order := scheduler.ask():
        curve = scores[order.setting, order.seed, windows[order.rung]]
        scheduler.tell(order, smoothed((score,) for score in curve.tolist()))
        trained[order.setting, order.seed] = rungs[order.rung]
    assert sum(trained.values()) <= runs * total, "The search has spent more than its budget."
    return scheduler.winner() or 0


SEARCHES = {"plain": plain_search, "rlx": rlx_search}


def replay(path: Path, runs: int, repeats: int) -> dict[str, float]:
    """Return each search's scaled result on one table."""
    with np.load(path) as table:
        scores, settings = table["scores"].astype(float), table["settings"].astype(float)
    finals = np.nan_to_num(scores[..., -1], nan=np.nanmin(scores))
    median, best = np.median(finals.mean(axis=1)), finals.mean(axis=1).max()
    results = {name: [] for name in SEARCHES}
    with threadpool_limits(1):
        for rng in map(np.random.default_rng, range(repeats)):
            rows, seeds = rng.permutation(len(scores)), rng.permutation(scores.shape[1])
            seen = scores[rows][:, seeds[:SEARCH_SEEDS]]
            for name, search in SEARCHES.items():
                winner = rows[search(seen, settings[rows], runs)]
                results[name].append(finals[winner, seeds[SEARCH_SEEDS:]].mean())
    spread = (best - median) or 1.0
    return {name: float((np.mean(each) - median) / spread) for name, each in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=50, help="the budget of a search, in full runs")
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.npz"))):
        parser.error(f"{options.folder} has no .npz files.")
    print("| Table | Plain search | rlx |\n|---|--:|--:|")
    tables = {}
    with ProcessPoolExecutor(available_cores()) as pool:
        one = functools.partial(replay, runs=options.runs, repeats=options.repeats)
        for path, result in zip(paths, pool.map(one, paths), strict=True):
            print(f"| {path.stem} | {result['plain']:.2f} | {result['rlx']:.2f} |", flush=True)
            tables[path.stem] = result
    means = {name: float(np.mean([each[name] for each in tables.values()])) for name in SEARCHES}
    print(json.dumps(means | {"runs": options.runs, "repeats": options.repeats, "tables": tables}))


if __name__ == "__main__":
    main()
