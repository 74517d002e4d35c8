"""Time `rlx plot` against SB3's plot_results plus savefig, as whole processes.

    python benchmarks/plot_speed.py [--episodes 1e6 1e7] [--repeats 3] [--keep FOLDER]

Both read the same 64 files, in turns, and each cell is the median of the repeats. The last row of
each size gives rlx the same files with one damaged row in every one of them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FILES = 64
BAD_ROW = "-1-97.310442,50,1.101377-88.402913,50,1.093551\r\n"
SB3_SCRIPT = """
import sys
import matplotlib
matplotlib.use("Agg")
from matplotlib import pyplot
from stable_baselines3.common.results_plotter import X_TIMESTEPS, plot_results
plot_results([sys.argv[1]], None, X_TIMESTEPS, "benchmark")
pyplot.savefig(sys.argv[2])
"""


def write_logs(folder: Path, episodes: int) -> None:
    """Noisy learning curves in SB3's format, in clean/ and damaged/."""
    import numpy as np

    random = np.random.default_rng(0)
    count = episodes // FILES
    for worker in range(FILES):
        rewards = 500 * (1 - np.exp(-4 * np.arange(count) / count)) + random.normal(0, 80, count)
        lengths = random.integers(20, 500, count)
        times = np.cumsum(lengths * random.uniform(0.0009, 0.0011, count))
        cells = zip(
            rewards.round(6).tolist(), lengths.tolist(), times.round(6).tolist(), strict=True
        )
        rows = [f"{reward},{length},{seconds}\r\n" for reward, length, seconds in cells]
        header = json.dumps({"t_start": 1700000000 + worker / 100, "env_id": "Benchmark-v0"})
        for kind, extra in (("clean", []), ("damaged", [BAD_ROW])):
            lines = [f"#{header}\nr,l,t\r\n", *rows[: count // 2], *extra, *rows[count // 2 :]]
            (folder / kind).mkdir(parents=True, exist_ok=True)
            (folder / kind / f"{worker}.monitor.csv").write_bytes("".join(lines).encode())


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds from start to exit, and peak resident megabytes."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read()}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def compare(folder: Path, episodes: int, repeats: int) -> None:
    if not (folder / "damaged" / f"{FILES - 1}.monitor.csv").exists():
        # A child starts with its parent's peak memory, so the parent has to stay small.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_logs, folder, episodes).result()
    plot = [sys.executable, "-m", "rlx", "plot"]
    commands = {
        "SB3": [sys.executable, "-c", SB3_SCRIPT, f"{folder}/clean", f"{folder}/sb3.png"],
        "rlx": [*plot, f"{folder}/clean", f"out={folder}/rlx.png"],
        "rlx, a bad row in each file": [*plot, f"{folder}/damaged", f"out={folder}/damaged.png"],
    }
    rounds = [
        {name: measure(command) for name, command in commands.items()} for _ in range(repeats)
    ]
    times = {name: [results[name][0] for results in rounds] for name in commands}
    peaks = {name: statistics.median(results[name][1] for results in rounds) for name in commands}
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(
            f"| {episodes:,} | {name} | {median:.2f} ({min(seconds):.2f} to {max(seconds):.2f}) "
            f"| {statistics.median(times['SB3']) / median:.1f} "
            f"| {peaks[name]:,.0f} | {peaks[name] / peaks['SB3']:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=float, nargs="+", default=[1e6, 1e7])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the logs and figures here, and reuse them")
    arguments = parser.parse_args()
    print("| Episodes | Program | Seconds (range) | Speed-up | Peak MB | Share of SB3's memory |")
    print("|--:|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for episodes in map(int, arguments.episodes):
            compare((arguments.keep or Path(scratch)) / str(episodes), episodes, arguments.repeats)


if __name__ == "__main__":
    main()
