"""Compare the speed of `rlx train` with a plain SB3 script. The method is in docs/performance.md.

python benchmarks/train_speed.py [CASE...] [--rounds N] [--sbx PYTHON] [--rltools PYTHON]
    [--release PYTHON]
"""

import argparse
import contextlib
import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from speed.cases import CASES, DEVICE_VARIABLE
from speed.contestant import Contestant, Crowded

RIVALS = "SB3", "SBX", "RLtools", "03c3e24", "Environment alone"
# Windows from which a rival's best variant is chosen. One alone is too much a matter of luck.
TRIALS = 2
# For each comparison of two ranks with one: its keys, and the steps of a run.
TWO_RANKS = {
    "two-ranks": ([*CASES["ppo-hopper"].overrides], 32_768),
    "two-ranks-zoo": (["env=hopper", "algo=ppo", "recipe=zoo"], 10_240),
}


def main() -> None:
    names = [*CASES, "busy-core", *TWO_RANKS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="timed windows for each contestant")
    parser.add_argument("--device", default="cpu", help="for rlx and SB3 alike: cpu or cuda")
    parser.add_argument("--sbx", metavar="PYTHON", help="an interpreter that has sbx-rl")
    parser.add_argument("--rltools", metavar="PYTHON", help="one that has rltools and no torch")
    parser.add_argument("--release", metavar="PYTHON", help="one that has rlx at commit 03c3e24")
    parser.add_argument(
        "--against",
        metavar="OVERRIDES",
        action="append",
        help="compare with rlx under these overrides instead, such as 'fast=false'",
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {', '.join(unknown)}; choose from {', '.join(names)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    rivals = options.against or RIVALS
    show("Case", "Steps/s", *rivals, "Peak MB", "First step, s")
    show("---", *["--:"] * (len(rivals) + 3))
    for name in options.cases or names:
        if name in TWO_RANKS:
            show(name, *two_ranks(*TWO_RANKS[name], options.rounds))
        elif name == "busy-core":
            show(name, *busy_core(options.rounds))
        else:
            with taking_turns(enter(name, options), options.rounds) as field:
                rlx, first = field[:2]
                ratios = {each.label: ratio(each.seconds, rlx.seconds) for each in field}
                show(
                    name,
                    speed(CASES[name].window, rlx.seconds),
                    *[ratios.get(rival, "") for rival in rivals],
                    f"{rlx.peak_megabytes():,.0f} / {first.peak_megabytes():,.0f}",
                    f"{rlx.first_step_seconds:.1f} / {first.first_step_seconds:.1f}",
                )


@contextlib.contextmanager
def taking_turns(contestants: Iterator[Contestant], rounds: int) -> Iterator[list[Contestant]]:
    """Time the contestants, and keep them alive inside the block."""
    with contextlib.ExitStack() as stack:
        field = [stack.enter_context(contextlib.closing(each)) for each in contestants]
        for _ in range(rounds):
            for contestant in field:
                contestant.seconds.append(contestant.run_window())
        yield field


def enter(name: str, options: argparse.Namespace) -> Iterator[Contestant]:
    """Start and warm up the contestants, rlx first."""
    os.environ[DEVICE_VARIABLE] = options.device
    yield Contestant("rlx", sys.executable, "rlx_train", name)
    for overrides in options.against or []:
        yield Contestant(overrides, sys.executable, "rlx_train", name, *shlex.split(overrides))
    if options.against:
        return
    # A few cheap environments gain nothing from processes of their own.
    vecs = ["dummy", "subproc"] if 4 < CASES[name].n_envs <= 16 else ["dummy"]
    yield fastest(name, "SB3", sys.executable, list(itertools.product(vecs, "12")))
    if options.sbx and "sbx" in CASES[name].peers:
        yield fastest(name, "SBX", options.sbx, [(vec, "1") for vec in vecs])
    if options.rltools and "rltools" in CASES[name].peers:
        yield Contestant("RLtools", options.rltools, "rltools_script", name)
    if options.release and "release" in CASES[name].peers:
        yield Contestant("03c3e24", options.release, "release_train", name)
    yield Contestant("Environment alone", sys.executable, "environment_alone", name)


def fastest(name: str, library: str, python: str, variants: list[tuple[str, str]]) -> Contestant:
    """Return the variant that is fastest in a trial."""
    tried: list[Contestant] = []
    try:
        for vec, threads in variants:
            arguments = name, library.lower(), vec, threads
            tried.append(Contestant(library, python, "plain_script", *arguments))
        trials = [[each.run_window() for each in tried] for _ in range(TRIALS)]
        seconds = dict(zip(tried, map(statistics.median, zip(*trials, strict=True)), strict=True))
        for variant, each in zip(variants, tried, strict=True):
            result = speed(CASES[name].window, [seconds[each]])
            print(f"{name}: {library} {variant} tried at {result} steps/s", file=sys.stderr)
        tried.sort(key=seconds.__getitem__)
        return tried.pop(0)
    finally:
        for loser in tried:
            loser.close()


def busy_core(rounds: int) -> tuple[str, str]:
    """A2C on Ms. Pac-Man once another program takes a core, against its speed on free cores."""
    name = "a2c-pacman"
    pair = (kind("rlx", sys.executable, "rlx_train", name) for kind in (Crowded, Contestant))
    with taking_turns(pair, rounds) as (crowded, free):
        result = ratio(free.seconds, crowded.seconds)
        return speed(CASES[name].window, crowded.seconds), f"{result} of rlx on free cores"


def two_ranks(keys: list[str], steps: int, rounds: int) -> tuple[str, str]:
    """PPO on Hopper: two ranks against one on one core. Each round is a whole run of either."""
    runs = [
        (whole_run(keys, steps, ranks=2), whole_run(keys, steps, ranks=1)) for _ in range(rounds)
    ]
    two, one = map(list, zip(*runs, strict=True))
    return speed(steps, two), f"{ratio(one, two)} of one rank on one core"


def whole_run(keys: list[str], steps: int, ranks: int) -> float:
    """The seconds from the first step to the last, with one core for each rank."""
    keys = [*keys, f"hardware.ranks={ranks}", "eval.episodes=0"]
    with tempfile.TemporaryDirectory() as folder:
        keys += [f"total_timesteps={steps}", f"hydra.run.dir={folder}"]
        subprocess.run(
            [sys.executable, "-m", "rlx", "train", *keys],
            env=os.environ | {"RLX_CORES": str(ranks)},
            check=True,
            capture_output=True,
        )
        return sum(json.loads(Path(folder, "run.json").read_text())["time_spent"].values())


def speed(steps: int, seconds: list[float]) -> str:
    return f"{steps / statistics.median(seconds):,.0f}"


def ratio(theirs: list[float], ours: list[float]) -> str:
    ratios = [first / second for first, second in zip(theirs, ours, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
