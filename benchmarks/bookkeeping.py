"""Measure what logs, supervision and checkpoints cost. The method is in docs/performance.md.

python benchmarks/bookkeeping.py [CASE...] [--pairs N] [--seconds S] [--learning]
"""

import argparse
import contextlib
import os
import statistics
import sys

from speed.cases import CASES
from speed.contestant import Contestant
from speed.stopwatch import WINDOW_VARIABLE

# Agents that learnt would drift apart, and so would the lengths of their episodes. Those of
# agents that do not are the shortest, which makes for the most logging.
_NO_LEARNING = "algo.learning_rate=1e-12"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--pairs", type=int, default=5, help="pairs of fresh processes")
    parser.add_argument("--seconds", type=float, default=20, help="training time of each process")
    parser.add_argument("--learning", action="store_true", help="let the agents learn")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}; choose from {', '.join(CASES)}")
    if options.pairs < 1:
        parser.error("--pairs must be at least 1")

    overrides = [] if options.learning else [_NO_LEARNING]
    print("| Case | Extra time (range) |\n|---|--:|", flush=True)
    for name in options.cases or CASES:
        # Two agents that learn soon play different games. Over several seeds that evens out.
        costs = [
            extra_time(name, options.seconds, [*overrides, f"seed={seed}"])
            for seed in range(options.pairs)
        ]
        spread = f"{min(costs):.1%} to {max(costs):.1%}"
        print(f"| {name} | {statistics.mean(costs):.1%} ({spread}) |", flush=True)


def extra_time(name: str, seconds: float, overrides: list[str]) -> float:
    """Compare total times, since a median would overlook what is rare, such as a checkpoint."""
    os.environ[WINDOW_VARIABLE] = str(CASES[name].short_window or CASES[name].window)
    with contextlib.ExitStack() as stack:
        full, bare = pair = [
            stack.enter_context(
                contextlib.closing(Contestant(module, sys.executable, module, name, *overrides))
            )
            for module in ("rlx_train", "bare_loop")
        ]
        while sum(bare.seconds) <= seconds:
            for contestant in pair:
                contestant.seconds.append(contestant.run_window())
    return sum(full.seconds) / sum(bare.seconds) - 1


if __name__ == "__main__":
    main()
