import os
import subprocess
import sys

import pytest
import torch
from commands import QUICK, toy

BAD_TRAINING = [
    ("env=pacmn", "Did you mean pacman?"),
    ("logger=wand", "Did you mean wandb?"),
    ("logger.mlflow.tracking_uri=a", "Add logger=mlflow."),
    ("algo.learning_rat=0.1", "Did you mean algo.learning_rate?"),
    ("+algo.learning_rat=0.1", "Did you mean algo.learning_rate?"),
    ("algo.buffer_size=5", "It belongs to algo=dqn"),
    ("env=gym", "Add env.id=VALUE"),
    ("env=gym env.id=CartPol-v1", "Did you mean CartPole-v1?"),
    ("env=gym env.id=nowhere:Thing-v0", "there is no module nowhere"),
    ("env=atari env.game=brekout", "Did you mean breakout?"),
    ("env=atari env.game=combat", "cannot play it alone"),
    ("env.kwargs.gravty=1", "gravty"),
    ("env.wrappers=[FlatenObservation]", "Did you mean FlattenObservation?"),
    ("algo=sac", "sac needs continuous actions"),
    ("env=pendulum algo=dqn", "dqn needs one discrete action"),
    ("n_envs=0", "n_envs=0 is not valid"),
    ("total_timesteps=lots", "expected a whole number"),
    ("algo.learning_rate=lin_fast", "lin_NUMBER"),
    ("algo.policy_kwargs.net_ark=[4]", "net_ark"),
    ("algo.batch_size=1", "batch_size"),
    ("--seed 3", "Write seed=3."),
    ("seed=1,2", "Add -m"),
    ("hydra/launcher=joblib", "Add -m"),
    ("-m hydra.run.dir=here", "takes hydra.sweep.dir"),
    ("pacman", "key=value"),
    ("--config-dir nowhere", "is not a folder"),
    ("env=Acrobot-v1 hardware.vec=native", "has no vector_entry_point"),
    ("env=doom hardware.vec=native", "Use hardware.vec=process"),
    ("hardware.partition=gpu", "Add hardware=slurm"),
    ("hardware.nodes=2", "add hardware=slurm, or run under torchrun"),
    ("env=pacman algo=a2c algo.rms_prop_eps=0.1", "has no effect"),
    ("algo=dqn hardware.ranks=2", "dqn cannot be distributed"),
    ("algo=a2c hardware.ranks=2 gradients_per_update=3", "more than the 2 worker(s)"),
    ("hydra.run.dir=/proc/rlx/run", "Cannot write to /proc/rlx/run"),
    ("-m algo=ppo,sac seed=0,1", "Job 2 (algo=sac seed=0): sac needs continuous actions"),
]
BAD_COMMANDS = [
    ("trian", "Did you mean train?"),
    ("resume nowhere", "No such file or folder: nowhere"),
    ("resume .", "holds no rlx run"),
    ("eval", "Name a run folder"),
    ("eval . --episodes 5", "Write episodes=5."),
    ("eval . episods=5", "Did you mean episodes?"),
    ("record . out=film.avi", "End it in .mp4 or .gif"),
    ("status .", "No runs under"),
]


@pytest.mark.parametrize(
    ("line", "remedy"), [(f"train {line}", remedy) for line, remedy in BAD_TRAINING] + BAD_COMMANDS
)
def test_bad_input_is_explained_and_leaves_nothing(start, tmp_path, line, remedy):
    command = start(*line.split()).wait(2)
    assert remedy in command.stderr
    assert "Traceback" not in command.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_gpu_that_torch_cannot_use_is_refused_or_warned_of(start, tmp_path):
    assert "hardware=cpu" in start("train", "hardware=gpu").wait(2).stderr
    assert list(tmp_path.iterdir()) == []
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho 'GPU 0: Some GPU'\n")
    driver.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    command = start("train", *QUICK, *toy(), "algo=a2c", "total_timesteps=10", PATH=path).wait()
    assert "warning: A GPU is present, but torch" in command.stderr
    assert "Hardware: cpu, 1 thread; 1 environment, inline." in command.stderr


@pytest.mark.parametrize(
    "line", ["--help", "train --help", "plot --help", "status", "train env=pong --cfg job"]
)
def test_light_commands_import_neither_torch_nor_a_simulator(tmp_path, line):
    script = (
        "import atexit, sys; from rlx.cli.main import console; "
        "atexit.register(lambda: print(bool({'torch', 'ale_py'} & {*sys.modules}))); console()"
    )
    command = [sys.executable, "-c", script, *line.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False"
