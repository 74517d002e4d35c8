"""Times a sweep of twelve tiny jobs against one such run, and the start of a sweep of 500.

python benchmarks/sweeps.py [--rounds 3]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TINY = "recipe=zoo", "algo=a2c", "total_timesteps=40"
LARGE = {
    "500 jobs, over two rates and ten seeds": (
        "algo.learning_rate=range(0.0001,0.00105,0.0001)",
        "algo.gamma=0.9,0.95,0.98,0.99,0.995",
        "seed=range(10)",
    ),
    "500 jobs, each with a model of its own": (
        "algo.n_steps=range(8,33)",
        "algo.batch_size=range(32,52)",
    ),
}


def seconds(*words: str, first_step: bool = False) -> float:
    """Return the time until `rlx train` ends, or until its first run has an episode log."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "rlx", "train", *words], cwd=folder, **quiet
        )
        while process.poll() is None:
            if first_step and any(Path(folder).rglob("*.monitor.csv")):
                taken = time.perf_counter() - start
                process.terminate()
                process.wait()
                return taken
            time.sleep(0.05)
        assert process.returncode == 0 and not first_step, words
        return time.perf_counter() - start


def spread(values: list[float], unit: str) -> str:
    return f"{statistics.median(values):.1f}{unit} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    alone, twelve, starts = [], [], {name: [] for name in LARGE}
    for _ in range(parser.parse_args().rounds):
        alone.append(seconds(*TINY))
        twelve.append(seconds("-m", *TINY, "seed=range(12)") / alone[-1])
        for name, words in LARGE.items():
            starts[name].append(seconds("-m", *words, first_step=True))
    print(f"One run of 40 steps: {spread(alone, ' s')}")
    print(f"Twelve in a sweep: {spread(twelve, 'x')}")
    for name, values in starts.items():
        print(f"First step of {name}: {spread(values, ' s')}")


if __name__ == "__main__":
    main()
