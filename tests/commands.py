"""Running rlx commands as real processes, which are forked with torch imported to save time."""

import csv
import importlib
import json
import multiprocessing
import os
import re
import resource
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

_PRELOADED = [
    "rlx.sweeps.preloading",
    "rlx.launch.rank",
    "rlx.cli.commands.train",
    "rlx.cli.commands.resume",
]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(_PRELOADED)

RLX = [sys.executable, "-m", "rlx"]
TESTS = Path(__file__).parent
# Two tests share two cores, and most have no use for an evaluation. Most also count on values that
# do not follow the budget; test_recipe_runs.py has the runs under the default recipe.
QUICK = ["hardware.threads=1", "eval.episodes=0", "recipe=zoo"]
REAL_GPU = "RLX_TEST_GPU" in os.environ
_STAND_IN = TESTS / "gpu/site"


def stand_in_gpus(count, **variables):
    """The variables that give a command, and all that it starts, the GPUs of gpu/site."""
    return {"STAND_IN_GPUS": str(count), "PYTHONPATH": f"{_STAND_IN}:{TESTS}", **variables}


def _become_rlx(arguments, folder, variables, out, err, limits):
    from rlx.cli.main import main

    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    os.setsid()
    os.chdir(folder)
    os.environ.update(variables)
    if "STAND_IN_GPUS" in variables:
        sys.path.insert(0, str(_STAND_IN))
        importlib.import_module("stand_in").install()
    for descriptor, name in (1, out), (2, err):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.exit(main(arguments))


class Command:
    """A running rlx command, with its output so far."""

    def __init__(self, arguments, folder, variables=None, limits=None):
        self._out, self._err = tempfile.NamedTemporaryFile(), tempfile.NamedTemporaryFile()  # noqa: SIM115
        details = list(map(str, arguments)), folder, variables or {}, self._out.name, self._err.name
        self._process = FORKS.Process(target=_become_rlx, args=(*details, limits or {}))
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return Path(self._out.name).read_text()

    @property
    def stderr(self):
        return Path(self._err.name).read_text()

    @property
    def code(self):
        return self._process.exitcode

    def wait(self, expected=0, seconds=180):
        self._process.join(seconds)
        assert self.code == expected, f"exit code {self.code}\n{self.stdout}\n{self.stderr}"
        return self

    def until(self, condition, seconds=90):
        """Wait until `condition()` is true. Fails if the command ends first."""
        wait_for(lambda: condition() or self.code is not None, seconds)
        assert condition(), f"it ended with {self.code}\n{self.stdout}\n{self.stderr}"
        return self

    def signal(self, number):
        os.kill(self.pid, number)
        return self

    def signal_group(self, number):
        os.killpg(self.pid, number)
        return self

    def descendants(self, module=""):
        found = psutil.Process(self.pid).children(recursive=True)
        return [
            child for child in found if is_running(child) and module in " ".join(child.cmdline())
        ]

    def end(self):
        if self.code is None:
            self.signal(signal.SIGKILL)
            self._process.join()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_end(processes):
    wait_for(lambda: not any(map(is_running, processes)), 20)
    return True


def record(run):
    return json.loads((run / "run.json").read_text())


def rows(run, columns=("r", "l", "step")):
    """For each Monitor file, its rows as numbers."""
    found = {}
    for path in sorted(run.glob("monitor/*.monitor.csv")):
        lines = path.read_text().splitlines()[1:]
        found[path.name] = [tuple(float(row[c]) for c in columns) for row in csv.DictReader(lines)]
    return found


def all_rows(run, columns=("r", "l", "step")):
    return [row for file_rows in rows(run, columns).values() for row in file_rows]


def has_episodes(run, count=1):
    files = run.glob("monitor/*.monitor.csv")
    return sum(max(path.read_bytes().count(b"\n") - 2, 0) for path in files) >= count


def checkpoint_steps(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/[0-9]*"))


def has_saved_past(run, step):
    return any(saved > step for saved in checkpoint_steps(run))


def weights(run):
    """Every tensor of model.zip, the optimisers' included."""
    from stable_baselines3.common.save_util import load_from_zip_file

    _, parameters, variables = load_from_zip_file(run / "model.zip", load_data=False, device="cpu")
    return dict(_tensors({"parameters": parameters, "variables": variables}, ""))


def _tensors(value, name):
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _tensors(part, f"{name}/{key}")
    elif hasattr(value, "numpy"):
        yield name, value.detach().numpy().tobytes()


def assert_same_run(run, reference):
    assert rows(run) == rows(reference)
    assert all_rows(reference), "there is no episode to compare"
    ours, theirs = weights(run), weights(reference)
    assert ours.keys() == theirs.keys()
    assert [name for name in theirs if ours[name] != theirs[name]] == []


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def toy(name="Toy", **kwargs):
    """The overrides for one of the environments in toy_envs.py."""
    settings = [f"env.kwargs.{key}={value}" for key, value in kwargs.items()]
    return ["env=gym", f"env.id=toy_envs:{name}-v0", *settings]


def habit(name, **kwargs):
    """The overrides for one of the environments in habits.py."""
    settings = [f"env.kwargs.{key}={value}" for key, value in kwargs.items()]
    return ["env=gym", f"env.id=habits:Habits{name}-v0", *settings]


def callback(name, **kwargs):
    """The overrides for one of the callbacks in user_code.py."""
    settings = [f"callbacks.{name}.{key}={value}" for key, value in kwargs.items()]
    return [f"callbacks.{name}._target_=user_code.{name}", *settings]


def advice(text):
    """The arguments of the last rlx command that a message gives."""
    return shlex.split(re.findall(r"rlx (fork .*|resume .*)", text)[-1])


def heartbeats(run):
    from rlx.runs.folder import RunFolder
    from rlx.runs.ranks import read_heartbeats

    return read_heartbeats(RunFolder(run))


def is_training(run, ranks=2):
    from rlx.runs.ranks import Stage

    stages = [beat.stage for beat in heartbeats(run).values() if not beat.is_server]
    return stages == [Stage.TRAINING] * ranks


def odd(name="Spaces", **kwargs):
    """The overrides for one of the environments in odd_envs.py."""
    settings = [f"env.kwargs.{key}={value}" for key, value in kwargs.items()]
    return [f"env=odd_envs:Odd{name}-v0", *settings]
