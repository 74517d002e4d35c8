"""What trains on a GPU also saves, resumes, evaluates, records and exports, with or without one."""

import importlib.util
import json
import re
import subprocess
import sys

import pytest
from commands import assert_same_run, checkpoint_steps, record, toy, weights

pytestmark = pytest.mark.long

BATCHED = "algo.n_steps=8 algo.batch_size=8"
REPLAY = "algo.buffer_size=200 algo.batch_size=8 algo.learning_starts=16 algo.train_freq=8"
Q_LEARNING = f"{REPLAY} algo.exploration_fraction=1e-9"
CARTPOLE, PENDULUM = (
    "env=gym env.id=CartPole-v1 recipe=sb3",
    "env=gym env.id=Pendulum-v1 recipe=sb3",
)
HER = f"{' '.join(toy('Goal'))} algo.replay_buffer_class=HerReplayBuffer"
PRIORITIES = "algo.replay_buffer_class=PrioritizedReplayBuffer algo.replay_buffer_kwargs.beta=1"
LSTM = f"algo=recurrent_ppo {CARTPOLE} {BATCHED} algo.n_epochs=1"
CASES = {
    "a2c on atari": "algo=a2c env=pong algo.n_steps=8 n_envs=2",
    "dqn on atari": f"algo=dqn env=pong {Q_LEARNING}",
    "ppo with gsde": f"algo=ppo {PENDULUM} {BATCHED} algo.use_sde=true normalize.obs=true",
    "recurrent ppo": LSTM,
    "maskable ppo": f"algo=maskable_ppo {' '.join(toy('Masked'))} {BATCHED} algo.n_epochs=1",
    "trpo": f"algo=trpo {CARTPOLE} {BATCHED}",
    "qrdqn with priorities": f"algo=qrdqn {CARTPOLE} {Q_LEARNING} {PRIORITIES}",
    "sac with her": f"algo=sac {HER} {REPLAY}",
    "tqc with gsde": f"algo=tqc {PENDULUM} {REPLAY} algo.use_sde=true",
    "crossq": f"algo=crossq {PENDULUM} {REPLAY}",
    "xqc": f"algo=xqc {PENDULUM} {REPLAY}",
    "rainbow": f"algo=rainbow {CARTPOLE} {REPLAY} {PRIORITIES}",
    "td3": f"algo=td3 {PENDULUM} {REPLAY} algo.action_noise=normal",
    "ars": f"algo=ars {PENDULUM} algo.n_delta=2 algo.policy=MlpPolicy",
    "a subclass": f"algo=a2c {CARTPOLE} algo.n_steps=8 algo._target_=gpu_code.Averaging",
}
SMALL = "algo.policy_kwargs.net_arch=[8]", "env.max_episode_steps=12", "hardware=gpu"


def inexact_reasons(command):
    return re.findall("not exact: (.*)", command.stderr)


@pytest.mark.parametrize("name", CASES)
def test_it_trains_and_resumes_across_devices(train, start, run, gpu, no_gpu, name):
    keys = *CASES[name].split(), *SMALL, "eval.episodes=1"
    assert "Hardware: cuda:0" in train(*keys, "total_timesteps=48", **gpu).wait().stderr
    assert json.loads(start("eval", run, "json=true", **no_gpu).wait().stdout)["step"] == 48

    for steps, choice, variables in (96, "cpu", no_gpu), (144, "gpu", gpu):
        before = weights(run)
        words = f"total_timesteps={steps}", f"hardware={choice}"
        found = inexact_reasons(start("resume", run, *words, **variables).wait())
        assert found[0].startswith("device changed from")
        assert record(run)["timesteps"] == steps and weights(run) != before


@pytest.mark.parametrize("name", CASES)
def test_a_resume_on_the_gpu_is_exact(train, start, run, tmp_path, gpu, name):
    keys = *CASES[name].split(), *SMALL
    train(*keys, "total_timesteps=96", into=tmp_path / "reference", **gpu).wait()
    train(*keys, "total_timesteps=48", **gpu).wait()
    assert inexact_reasons(start("resume", run, "total_timesteps=96", **gpu).wait()) == []
    assert_same_run(run, tmp_path / "reference")


@pytest.mark.parametrize("name", ["a2c on atari", "recurrent ppo"])
def test_videos_exports_and_model_zip_need_no_gpu(train, start, run, tmp_path, gpu, no_gpu, name):
    keys = *CASES[name].split(), *SMALL, "video.every=32", "video.max_steps=3", "video.format=gif"
    assert "warning" not in train(*keys, "total_timesteps=48", **gpu).wait().stderr
    assert list(run.glob("videos/*.gif"))
    start("record", run, "out=film.gif", "max_steps=3", **gpu).wait()
    assert (tmp_path / "film.gif").stat().st_size > 0
    if importlib.util.find_spec("onnxruntime"):
        start("export", run, "out=policy.onnx", **gpu).wait()
        assert (tmp_path / "policy.onnx").stat().st_size > 0
    script = "from stable_baselines3.common import save_util; save_util.load_from_zip_file('model')"
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    subprocess.run(command, cwd=run, env={"CUDA_VISIBLE_DEVICES": ""}, check=True)


@pytest.mark.parametrize("name", ["recurrent ppo", "sac with her", "a subclass", "ars"])
def test_after_a_fault_of_the_gpu_the_last_snapshot_is_saved(
    train, start, run, tmp_path, gpu, name
):
    keys = *CASES[name].split(), *SMALL, "callbacks.faults._target_=gpu_code.Faults"
    keys += ("total_timesteps=192",)
    train(*keys, into=tmp_path / "reference", **gpu).wait()
    failed = train(*keys, FAULT_AT="150", **gpu).wait(1)
    assert "device-side assert" in failed.stderr
    assert 48 <= checkpoint_steps(run)[-1] < 150
    start("resume", run, **gpu).wait()
    assert_same_run(run, tmp_path / "reference")


def test_adam_counts_its_steps_on_the_host_after_a_resume(train, start, run, gpu):
    keys = f"algo=ppo {CARTPOLE} {BATCHED} callbacks.shows._target_=gpu_code.ShowsSteps".split()
    train(*keys, *SMALL, "total_timesteps=8", **gpu).wait()
    resumed = start("resume", run, "total_timesteps=16", **gpu).wait()
    assert (resumed.stdout + resumed.stderr).count("{('cpu', 'cuda')}") == 8
