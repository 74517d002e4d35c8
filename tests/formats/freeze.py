"""Stores small runs, sweeps and searches of the installed rlx, with what it then makes of them.

    python tests/formats/freeze.py tests/formats/format-N.tar.xz

Run it once for each released format, on that release. The searches' commands are those of format 1.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

# Records hold their working folder, so it has a name that says nothing of the machine.
WORKING_DIR = Path("/tmp/rlx-stored-runs")
SMALL = "hardware.threads=1 eval.episodes=2 algo.policy_kwargs.net_arch=[8]"
PPO = f"{SMALL} algo=ppo n_envs=2 algo.n_steps=32 algo.batch_size=32 algo.n_epochs=2"
CARTPOLE = f"{PPO} env=gym env.id=CartPole-v1 total_timesteps=128"
OFF_POLICY = "algo.learning_starts=20 algo.buffer_size=500 algo.batch_size=8"
RUNS = {
    "on-policy": f"{CARTPOLE} normalize.obs=true normalize.reward=true",
    "off-policy": f"{SMALL} {OFF_POLICY} algo=sac env=gym env.id=Pendulum-v1 total_timesteps=64 "
    "env.max_episode_steps=25 algo.action_noise=normal",
    "atari": f"{SMALL} {OFF_POLICY} algo=dqn env=pacman n_envs=2 total_timesteps=64 "
    "env.max_episode_steps=25 algo.policy_kwargs.features_extractor_kwargs.features_dim=4 "
    "algo.policy_kwargs.optimizer_class=SGD algo.target_update_interval=8",
    "two-ranks": f"{CARTPOLE} hardware.ranks=2",
    "subclass": f"{CARTPOLE} algo._target_=stored_code.Decaying algo.kwargs.decay=0.9 "
    "algo.ent_coef=0.1 callbacks.counting._target_=stored_code.Counting",
    "wrappers": f"{PPO} env=stored_code:StoredHeater-v0 total_timesteps=128 "
    "env.wrappers=[{RescaleAction:{min_action:-1.0,max_action:1.0}},NormalizeObservation]",
}
FROM_PYTHON = f"""
import rlx, stored_code
length = 5
words = "{PPO} total_timesteps=128 hydra.run.dir=from-python".split()
rlx.train(*words, env=lambda: stored_code.Heater(length))
"""
SPACE = "algo.learning_rate=tag(log,interval(1e-4,1e-2))"
COLLECTIONS = {
    "sweep": f"train -m {CARTPOLE} algo.gamma=0.9,0.99 seed=0,1",
    "search": f"tune {CARTPOLE} {SPACE} tune.space=[] tune.trials=3 tune.rungs=2 tune.reduction=2 "
    "tune.finalists=1 tune.seeds=2 parallel=1",
    "sweeper-search": f"train -m hydra/sweeper=optuna {CARTPOLE} {SPACE} hydra.sweeper.n_trials=2",
}
# Pictures and logs are large or name the machine, and no command reads them.
LEFT_OUT = "curve.png", "train.log", "train.1.log", "console.log", "ranks", "__pycache__"


def rlx(*words):
    command = [sys.executable, "-m", "rlx", *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def outcome(run):
    """A run's episodes, and the sum of the absolute values of each tensor of its policy."""
    from stable_baselines3.common.save_util import load_from_zip_file

    _, parameters, _ = load_from_zip_file(Path(run, "model.zip"), load_data=False, device="cpu")
    sums = {name: float(each.double().abs().sum()) for name, each in parameters["policy"].items()}
    logs = sorted(Path(run).glob("monitor/*.monitor.csv"))
    rows = [line.split(",") for log in logs for line in log.read_text().splitlines()[2:]]
    return {
        "weights": sums,
        "returns": [float(row[0]) for row in rows],
        "steps": [int(row[3]) for row in rows],
    }


def expectations(run):
    """What the release scores, and where it ends when a copy is resumed to 384 steps."""
    returns = json.loads(rlx("eval", run, "json=true"))["returns"]
    shutil.copytree(run, "resumed")
    rlx("resume", "resumed", "total_timesteps=384")
    resumed = outcome("resumed")
    shutil.rmtree("resumed")
    return {"evaluation": returns, "resumed": resumed}


def stored(entry):
    entry.uname = entry.gname = ""
    return None if Path(entry.name).name in LEFT_OUT else entry


def freeze(archive):
    WORKING_DIR.mkdir()
    shutil.copy(Path(__file__).with_name("stored_code.py"), WORKING_DIR)
    os.chdir(WORKING_DIR)
    for name, words in RUNS.items():
        rlx("train", *words.split(), f"hydra.run.dir={name}")
    rlx("fork", "on-policy", "algo.gamma=0.9", "total_timesteps=256", "hydra.run.dir=fork")
    subprocess.run([sys.executable, "-c", FROM_PYTHON], check=True)
    for name, words in COLLECTIONS.items():
        rlx(*words.split(), f"hydra.sweep.dir={name}")
    expected = {run: expectations(run) for run in (*RUNS, "fork", "from-python")}
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:xz") as tar:
        for name in sorted(os.listdir()):
            tar.add(name, filter=stored)
    shutil.rmtree(WORKING_DIR)


if __name__ == "__main__":
    freeze(Path(sys.argv[1]).absolute())
