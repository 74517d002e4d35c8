"""`rlx export` writes a file that acts as the policy does, or writes nothing."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import QUICK, odd, toy
from gymnasium import spaces

import rlx
from rlx.cli.commands import export
from rlx.config.algorithms import ALGORITHMS

onnxruntime = pytest.importorskip("onnxruntime", reason="needs [export]")

ON_POLICY = "algo.n_steps=16 total_timesteps=32 n_envs=1"
OFF_POLICY = "algo.learning_starts=20 algo.batch_size=8 algo.buffer_size=99 total_timesteps=30"
PENDULUM = "env=gym env.id=Pendulum-v1 recipe=sb3 normalize.obs=true normalize.clip_obs=1"
CARTPOLE = "env=gym env.id=CartPole-v1 recipe=sb3"
CASES = {
    "a2c": f"env=pong {ON_POLICY}",
    "a3c": f"{CARTPOLE} algo.lstm=true {ON_POLICY}",
    "ba3c": f"{CARTPOLE} env.frame_stack=2 {ON_POLICY}",
    "ppo": f"{PENDULUM} algo.use_sde=true algo.policy_kwargs.squash_output=true {ON_POLICY}",
    "trpo": f"{PENDULUM} env.wrappers=[NormalizeObservation] {ON_POLICY}",
    "recurrent_ppo": f"{PENDULUM} algo.policy_kwargs.n_lstm_layers=2 {ON_POLICY}",
    "maskable_ppo": f"{' '.join(toy('Masked'))} {ON_POLICY}",
    "dqn": f"{CARTPOLE} {OFF_POLICY}",
    "qrdqn": f"{CARTPOLE} {OFF_POLICY}",
    "sac": f"{' '.join(toy('Goal'))} algo.replay_buffer_class=HerReplayBuffer {OFF_POLICY}",
    "td3": f"{PENDULUM} env.wrappers=[{{TimeLimit:{{max_episode_steps:30}}}}] {OFF_POLICY}",
    "ddpg": f"{PENDULUM} {OFF_POLICY}",
    "tqc": f"{PENDULUM} algo.use_sde=true {OFF_POLICY}",
    "crossq": f"{PENDULUM} algo.policy_kwargs.net_arch=[16] {OFF_POLICY}",
    "xqc": f"{PENDULUM} {OFF_POLICY}",
    "rainbow": f"{CARTPOLE} {OFF_POLICY}",
    "ars": f"{PENDULUM} algo.n_delta=2 algo.n_top=1 total_timesteps=9",
}


@pytest.fixture
def exported(run, capsys, monkeypatch):
    """Trains and exports in this process, which spares each test the import of the exporter."""
    monkeypatch.chdir(run.parent)

    def exported(*words):
        rlx.train(*QUICK, *words, f"hydra.run.dir={run}")
        assert export.main([str(run), "episodes=2", "max_steps=40"]) == 0
        output = capsys.readouterr().out
        assert "its actions were the policy's" in output
        return onnxruntime.InferenceSession(run / "policy.onnx"), output

    return exported


@pytest.mark.long
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_is_exported_and_checked(exported, algo):
    session, output = exported(f"algo={algo}", *CASES[algo].split())
    inputs = {tensor.name for tensor in session.get_inputs()}
    assert ("action_masks" in inputs) == (algo == "maskable_ppo")
    assert ({"state_h", "state_c", "episode_start"} < inputs) == (algo in ("a3c", "recurrent_ppo"))
    outside = {"a2c": "84x84, the last 4 stacked", "ba3c": "the last 2 observations joined"}
    outside["td3"] = "Outside: TimeLimit(max_episode_steps=30)"
    assert f"{outside.get(algo, 'Outside: nothing')}\n" in output


def test_the_file_takes_raw_batches_and_gives_final_actions(exported, run):
    words = f"{PENDULUM} {ON_POLICY} algo=a2c algo.learning_rate=0.3".split()
    session, _ = exported(*words)
    raw = np.random.default_rng(0).normal(0, 9, (50, 3)).astype(np.float32)
    (actions,) = session.run(["action"], {"observation": raw})
    expected, _ = rlx.load(run).policy().predict(raw, deterministic=True)
    np.testing.assert_allclose(actions, expected, atol=1e-4)
    assert np.abs(actions).max() == 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("observes", "acts"),
    [
        ("nested", "mixed"),
        ("start", "starts"),
        ("small_image", "tuple"),
        ("float_image", "integer"),
        ("bytes", "grid"),
    ],
)
def test_adapted_spaces_are_inside_the_file(exported, observes, acts):
    from odd_envs import ACTIONS

    words = *odd(observes=observes, acts=acts), "algo=a2c", *ON_POLICY.split()
    session, _ = exported(*words)
    names = [tensor.name for tensor in session.get_outputs()]
    declared = ACTIONS[acts]
    keys = getattr(declared, "keys", lambda: range(len(declared)))
    is_nested = isinstance(declared, spaces.Dict | spaces.Tuple)
    assert names == ([f"action/{key}" for key in keys()] if is_nested else ["action"])


@pytest.mark.long
def test_a_file_that_acts_differently_is_not_written(train, start, run):
    words = "algo=dqn", "algo._target_=user_code.Contrary", *f"{CARTPOLE} {OFF_POLICY}".split()
    train(*words).wait()
    assert "acts differently from the trained one" in start("export", run).wait(1).stderr
    assert not list(run.glob("*.onnx"))


@pytest.mark.long
def test_the_documented_program_needs_only_onnxruntime_and_numpy(exported, run):
    exported("env=cartpole", *ON_POLICY.split())
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    barred = "import sys; sys.modules.update(rlx=None, torch=None, gymnasium=None, onnx=None)\n"
    program = barred + re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=run).strip() in (b"0", b"1")
