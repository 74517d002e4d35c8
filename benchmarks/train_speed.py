"""Compare the speed of `rlx train` with a plain SB3 script. The method is in docs/performance.md.

python benchmarks/train_speed.py [CASE...] [--rounds N] [--sbx PYTHON] [--against ...]
"""

import argparse
import contextlib
import itertools
import shlex
import statistics
import sys
from collections.abc import Iterator

from speed.cases import CASES, Case
from speed.contestant import Contestant

HEADER = (
    "| Case | Contestant | Steps/s | rlx is faster by (range) | Peak MB | First step |\n"
    "|---|---|--:|--:|--:|--:|"
)
# Windows from which a rival's best variant is chosen. One alone is too much a matter of luck.
TRIALS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="timed windows for each contestant")
    parser.add_argument("--sbx", metavar="PYTHON", help="an interpreter that has sbx-rl")
    parser.add_argument(
        "--against",
        metavar="OVERRIDES",
        action="append",
        help="compare with rlx under these overrides instead, such as 'fast=false'",
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}; choose from {', '.join(CASES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(HEADER, flush=True)
    for name in options.cases or CASES:
        with contextlib.ExitStack() as stack:
            field = [
                stack.enter_context(contextlib.closing(contestant))
                for contestant in enter(name, options)
            ]
            for _ in range(options.rounds):
                for contestant in field:
                    contestant.seconds.append(contestant.run_window())
            for contestant in field:
                print(row(name, CASES[name], contestant, field[0]), flush=True)


def enter(name: str, options: argparse.Namespace) -> Iterator[Contestant]:
    """Start and warm up the contestants, rlx first."""
    yield Contestant("rlx", sys.executable, "rlx_train", name)
    for overrides in options.against or []:
        label = f"rlx {overrides}"
        yield Contestant(label, sys.executable, "rlx_train", name, *shlex.split(overrides))
    if options.against:
        return
    # One environment gains nothing from a process of its own.
    vecs = ["dummy", "subproc"] if CASES[name].n_envs > 1 else ["dummy"]
    yield fastest(name, "sb3", sys.executable, list(itertools.product(vecs, "12")))
    if options.sbx and CASES[name].mujoco:
        yield fastest(name, "sbx", options.sbx, [(vec, "1") for vec in vecs])
    yield Contestant("environment alone", sys.executable, "environment_alone", name)


def fastest(name: str, library: str, python: str, variants: list[tuple[str, str]]) -> Contestant:
    """Return the variant that is fastest in a trial."""
    tried: list[Contestant] = []
    try:
        for vec, threads in variants:
            label = f"SB3, {vec}, {threads} thread(s)" if library == "sb3" else f"SBX, {vec}"
            tried.append(Contestant(label, python, "plain_script", name, library, vec, threads))
        trials = [[each.run_window() for each in tried] for _ in range(TRIALS)]
        seconds = dict(zip(tried, map(statistics.median, zip(*trials, strict=True)), strict=True))
        for contestant in tried:
            speed = CASES[name].window / seconds[contestant]
            print(f"{name}: {contestant.label} tried at {speed:,.0f} steps/s", file=sys.stderr)
        tried.sort(key=seconds.__getitem__)
        return tried.pop(0)
    finally:
        for loser in tried:
            loser.close()


def row(name: str, case: Case, contestant: Contestant, rlx: Contestant) -> str:
    ratios = [theirs / ours for theirs, ours in zip(contestant.seconds, rlx.seconds, strict=True)]
    ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    cells = [
        name if contestant is rlx else "",
        contestant.label,
        f"{case.window / statistics.median(contestant.seconds):,.0f}",
        "" if contestant is rlx else ratio,
        f"{contestant.peak_megabytes():,.0f}",
        f"{contestant.first_step_seconds:.1f} s",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
