"""Small Monitor logs and runs on disk, for the tests of the reader, the plots and the report."""

import csv
import json
import xml.etree.ElementTree as ElementTree
from pathlib import Path

from rlx.config.settings import merged
from rlx.monitor.writer import MonitorWriter
from rlx.runs.folder import RunFolder
from rlx.runs.record import RunRecord
from rlx.runs.run import Run

START = 1700000000.5


def header(t_start=START, env_id="Reacher-v5", **more):
    return "#" + json.dumps({"t_start": t_start, "env_id": env_id, **more}) + "\n"


def write(path: Path, content: str | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def sb3_log(path: Path, rewards, length=50, **header_values) -> Path:
    """As SB3 writes it: LF after the header, CR LF after the rest."""
    rows = "".join(f"{reward},{length},{at + 1.25}\r\n" for at, reward in enumerate(rewards))
    return write(path, header(**header_values) + "r,l,t\r\n" + rows)


def rlx_run(
    path: Path,
    rewards,
    *,
    seed=0,
    algo="ppo",
    env_id="CartPole-v1",
    tuned=None,
    workers=((0, 0),),
    frame_skip=1,
    settings=None,
    **record,
) -> RunFolder:
    """A run whose workers take turns: episode i ends at step 100 (i + 1), after i + 1 seconds."""
    run = RunFolder(path)
    run.monitors.mkdir(parents=True)
    top = {"t_start": START, "env_id": env_id, "rlx": 1, "frame_skip": frame_skip}
    writers = [MonitorWriter(run.monitor(*worker), top, ["step"]) for worker in workers]
    for at, reward in enumerate(rewards):
        writers[at % len(writers)].write(reward, 10, at + 1.0, [100 * (at + 1)])
    for writer in writers:
        writer.close()
    steps = 100 * len(rewards)
    config = {
        "env": {"name": env_id.lower(), "id": env_id},
        "algo": {"name": algo, "learning_rate": 0.001, **(tuned or {})},
        "seed": seed,
    }
    config = merged(config, settings or {})
    values = {"state": "finished", "timesteps": steps, "total_timesteps": steps}
    values |= {"elapsed": float(len(rewards)), "config": config, **record}
    Run(path, RunRecord(**values)).save()
    return run


def csv_rows(path: Path) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def svg_texts(path: Path) -> list[str]:
    return [node.text for node in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]
