"""The share of a synchronous update that goes to communication, and an estimate for more nodes.

python benchmarks/communication.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from stable_baselines3 import A2C

ROUNDS = 3
STEPS = 12_800
SAMPLES_AN_UPDATE = 64  # two ranks of 32
NODES = 2, 4, 8, 16, 32, 64
# Assumed, not measured: bytes a second, and seconds a message.
NETWORKS = {"10 Gb/s, 50 µs": (10e9 / 8, 50e-6), "100 Gb/s, 5 µs": (100e9 / 8, 5e-6)}


def measure() -> tuple[float, float, int]:
    """Seconds of work and of communication in one update, and the gradient's size in bytes."""
    # Ranks on one machine would share memory, which nodes cannot. They use gloo instead if the path
    # of the temporary folder is too long for a Unix socket.
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(prefix="x" * 120) as long_path,
    ):
        keys = f"env=breakout algo=ba3c hardware.ranks=2 total_timesteps={STEPS} eval.episodes=0"
        command = [sys.executable, "-m", "rlx", "train", *keys.split(), f"hydra.run.dir={folder}"]
        subprocess.run(
            command, env=os.environ | {"TMPDIR": long_path}, check=True, capture_output=True
        )
        spent = json.loads(Path(folder, "run.json").read_text())["time_spent"]
        policy = A2C.load(Path(folder, "model.zip")).policy
    updates = STEPS / SAMPLES_AN_UPDATE
    work = spent["environments"] + spent["acting"] + spent["learning"]
    size = 4 * sum(parameter.numel() for parameter in policy.parameters())
    return work / updates, spent["communication"] / updates, size


def main() -> None:
    rounds = [measure() for _ in range(ROUNDS)]
    work, talk, size = (statistics.median(each) for each in zip(*rounds, strict=True))
    shares = sorted(each[1] / (each[0] + each[1]) for each in rounds)
    print(
        f"Work {work * 1e3:.1f} ms, communication {talk * 1e3:.1f} ms, gradient {size / 1e6:.1f} MB"
    )
    print(f"Share: {statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})\n")
    print("| Nodes | " + " | ".join(map(str, NODES)) + " |\n|---|" + "--:|" * len(NODES))
    for name, (bandwidth, latency) in NETWORKS.items():
        speed_ups = []
        for nodes in NODES:
            # Two ring all-reduces an update: the gradient, and the flags for stopping and saving.
            share = 2 * (nodes - 1) / nodes
            ring = share * (talk + size / bandwidth) + 2 * 2 * (nodes - 1) * latency
            speed_ups.append(f"{nodes * work / (work + ring):.1f}x")
        print(f"| {name} | " + " | ".join(speed_ups) + " |")


if __name__ == "__main__":
    main()
