"""`rlx export out=policy.c` writes C that acts as the policy does, or writes nothing."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs
import plant
import pytest
import stable_baselines3 as sb3
import torch
import units
from commands import QUICK, odd, toy
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

import rlx
from rlx.algorithms.policy import Policy
from rlx.algorithms.sb3.mlp import read_mlp
from rlx.api.export import export
from rlx.cli.commands import export as command
from rlx.config.algorithms import ALGORITHMS
from rlx.envs.adaptation import RECIPE_ATTRIBUTE, adapt
from rlx.errors import InputError, RunError
from rlx.policies.export_c import export_c
from rlx.policies.export_check import ExportCheck, Interface

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

STRICT = "-Wall", "-Wextra", "-pedantic", "-Werror"
ON_POLICY = "algo.n_steps=16 total_timesteps=32 n_envs=1"
OFF_POLICY = "algo.learning_starts=20 algo.batch_size=8 algo.buffer_size=99 total_timesteps=30"
OFF_POLICY += " algo.policy_kwargs.net_arch=[16,8]"
# Larger weights in the last layer, so that the actions vary with the observation.
A2C = f"algo=a2c {ON_POLICY} algo.policy_kwargs.ortho_init=false"
PENDULUM = "env=gym env.id=Pendulum-v1 recipe=sb3 normalize.obs=true normalize.clip_obs=1"
OVEN = "env=plant:PlantOven-v0 normalize.obs=true"
SPACES = f"{' '.join(odd(acts='start'))} recipe=sb3"
# The first has an LSTM, and the others have the policy of A2C or of TD3.
LEFT_OUT = "recurrent_ppo", "a3c", "ba3c", "ddpg"
CASES = {
    "a2c": f"{' '.join(odd(observes='counts', acts='grid'))} {ON_POLICY}",
    "ppo": f"{PENDULUM} algo.use_sde=true algo.policy_kwargs.squash_output=true {ON_POLICY}",
    "trpo": f"{PENDULUM} {ON_POLICY}",
    "maskable_ppo": f"{' '.join(toy('Masked'))} {ON_POLICY}",
    "dqn": f"{SPACES} {OFF_POLICY}",
    "qrdqn": f"{SPACES} {OFF_POLICY}",
    "sac": f"{' '.join(toy('Goal'))} algo.replay_buffer_class=HerReplayBuffer {OFF_POLICY}",
    "td3": f"{OVEN} {OFF_POLICY}",
    "tqc": f"{PENDULUM} algo.use_sde=true {OFF_POLICY}",
    "crossq": f"{PENDULUM} {OFF_POLICY}",
    "xqc": f"{OVEN} {OFF_POLICY}",
    "rainbow": f"{SPACES} {OFF_POLICY}",
    "ars": f"{OVEN} algo.policy=LinearPolicy algo.n_delta=2 algo.n_top=1 total_timesteps=9",
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(words, **options):
    return rlx.train(*QUICK, "hardware.vec=inline", *words.split(), **options)


def assert_no_warnings():
    subprocess.run(["cc", "-std=c99", *STRICT, "-O2", "-c", "policy.c"], check=True)
    if shutil.which("g++"):
        subprocess.run(["g++", "-xc++", *STRICT, "-fsyntax-only", "policy.c"], check=True)


def exported(run, **options):
    """Export a run, and return the summary."""
    lines = []
    path = export(run, "policy.c", episodes=2, max_steps=40, show=lines.append, **options)
    assert path == Path("policy.c")
    assert "its actions were the policy's" in lines[4]
    assert_no_warnings()
    return "\n".join(lines)


def actions_of_program(observations, real="float"):
    """Link policy.c into a program that knows nothing of rlx, and return what that prints."""
    Path("main.c").write_text(f"""
        #include <stdio.h>
        #include "policy.c"
        int main(void) {{
            {real} observation[POLICY_OBSERVATION_SIZE], action[POLICY_ACTION_SIZE];
            while (fread(observation, sizeof observation, 1, stdin)) {{
                policy(observation, action);
                fwrite(action, sizeof action, 1, stdout);
            }}
        }}""")
    subprocess.run(["cc", "-std=c99", "main.c", "-o", "main", "-lm"], check=True)
    rows = np.array(observations, np.float32 if real == "float" else np.float64)
    printed = subprocess.check_output(["./main"], input=rows.tobytes())
    return np.frombuffer(printed, rows.dtype).reshape(len(rows), -1)


def export_untrained(env, algorithm=sb3.A2C, policy=None, edit=None, **policy_kwargs):
    """Export a model with large random weights, which is quicker than a run. Return the C file."""
    adapted = adapt(env, images=True)
    is_dict = isinstance(adapted.observation_space, spaces.Dict)
    policy = policy or ("MultiInputPolicy" if is_dict else "MlpPolicy")
    model = algorithm(policy, adapted, seed=0, policy_kwargs={"net_arch": [16]} | policy_kwargs)
    if adapted is not env:
        setattr(model, RECIPE_ATTRIBUTE, adapted.adaptation.recipe)
    if edit:
        edit(model.policy)
    for weights in model.policy.parameters():
        nn.init.normal_(weights, std=weights.shape[-1] ** -0.5)
    name = "maskable_ppo" if hasattr(env, "action_masks") else "a2c"
    loaded = Policy(model, None, ALGORITHMS[name], None)
    interface = Interface(loaded, env.observation_space, env.action_space)
    check = ExportCheck(interface, env, [0, 1, 2], 10)
    result = export_c(interface, read_mlp(model.policy), check, "Odd", double=False)
    assert result.agreement.steps == 30
    assert result.agreement.largest_difference < 1e-5
    Path("policy.c").write_bytes(result.content)
    assert_no_warnings()
    return result.content.decode()


def test_the_function_takes_raw_numbers_and_gives_final_actions(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    run = trained(f"{PENDULUM} {A2C} algo.learning_rate=0.02")
    assert command.main([str(run.path), "out=policy.c", "max_steps=20"]) == 0
    assert "Inputs:  float observation[3]\nOutputs: float action[1]\n" in capsys.readouterr().out
    raw = np.random.default_rng(0).normal(0, 1, (50, 3)).astype(np.float32)
    expected, _ = run.policy().predict(raw, deterministic=True)
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(actions_of_program(raw), expected, atol=1e-5)
    assert np.isnan(actions_of_program([[0, np.nan, 0]])).all()
    assert_no_warnings()
    needed = subprocess.check_output(["nm", "-u", "policy.o"], text=True).split()[1::2]
    assert {name.strip("_") for name in needed} <= {"tanhf", "stack_chk_fail"}

    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    Path("main.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    subprocess.run(["cc", "-std=c99", *STRICT, "main.c", "policy.c", "-lm"], check=True)
    expected, _ = run.policy().predict(np.float32([1, 0, 0.5]), deterministic=True)
    assert float(subprocess.check_output("./a.out")) == pytest.approx(expected[0], abs=1e-5)

    with pytest.raises(InputError, match="rlx did not write it"):
        export(run, "main.c")
    with pytest.raises(InputError, match=r"rlx\[export\].*out=policy.c"):
        export(run)
    with pytest.raises(InputError, match="is for a C file"):
        export(run, double=True)


@pytest.mark.long
@pytest.mark.parametrize("algo", [name for name in ALGORITHMS if name not in LEFT_OUT])
def test_every_algorithm_with_an_mlp_is_exported_and_checked(algo):
    summary = exported(trained(f"algo={algo} {CASES[algo]}"))
    assert ("action_masks at [1..5]" in summary) == (algo == "maskable_ppo")


@pytest.mark.parametrize(
    ("observes", "acts"),
    [
        ("nested", "mixed"),
        pytest.param("start", "starts", marks=pytest.mark.long),
        pytest.param("small_image", "tuple", marks=pytest.mark.long),
        pytest.param("float_image", "integer", marks=pytest.mark.long),
        pytest.param(spaces.MultiBinary([2, 2]), spaces.MultiBinary(3), marks=pytest.mark.long),
        (spaces.Box(0, 255, (5, 4, 3), np.uint8), spaces.Box(-3, 5, (2, 2))),
        (spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 5]]), "grid"),
    ],
)
def test_spaces_become_flat_arrays(observes, acts):
    export_untrained(odd_envs.Spaces(observes, acts))


class Switches(odd_envs.Spaces):
    def action_masks(self):
        return np.array([self.clock % 2, 1, 1, self.clock % 3, 1, 1], bool)


@pytest.mark.parametrize("acts", [spaces.MultiBinary(3), spaces.MultiDiscrete([2, 4])], ids=str)
def test_masks_follow_the_observation(acts):
    from sb3_contrib import MaskablePPO

    assert re.search(
        r"observation\[3..8\] +action_masks", export_untrained(Switches(acts=acts), MaskablePPO)
    )
    masks = [[1, 0, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0]]
    assert actions_of_program([[0, 0, 0, *row] for row in masks])[:, :2].tolist() == [
        [0, 1],
        [1, 1],
    ]


def test_every_kind_of_layer():
    names = (
        "ReLU LeakyReLU ELU SELU GELU Sigmoid SiLU Mish Softplus Softsign ReLU6 Hardtanh Dropout"
    )
    layers = [getattr(nn, name)() for name in names.split()]
    layers += [nn.GELU("tanh"), nn.Softplus(2, 1), nn.LayerNorm(16), nn.BatchNorm1d(16)]
    layers[-1].running_mean += torch.linspace(-1, 1, 16)
    layers[-1].running_var *= torch.linspace(0.01, 0.1, 16)

    def deepen(policy):
        for layer in layers:
            policy.mlp_extractor.policy_net.extend([nn.Linear(16, 16, bias=False), layer])

    export_untrained(odd_envs.Spaces(acts=spaces.Box(-3, 3, (4,))), edit=deepen)


def test_the_header_gives_the_layout_and_keeps_text_as_text():
    keys = "a */ b /* c", "größe??/", "policy_row(\n#error\\", "\u202e*\\\n/"
    observes = spaces.Dict([(key, spaces.Box(0, 1, (2,))) for key in keys])
    source = export_untrained(odd_envs.Spaces(observes, "mixed"))
    assert re.search(r"observation\[2..3\] +größe\? \?/: 2 numbers, from 0.0 to 1.0", source)
    assert re.search(r"action\[0\] +gear: 1 integer, from 1 to 2\n.*action\[1\] +pedal", source)


def test_a_float_action_stays_within_bounds_that_no_float_equals():
    export_untrained(odd_envs.Spaces(acts=spaces.Box(-0.1, 0.1, (4,), np.float64)))
    actions = actions_of_program(np.random.default_rng(0).normal(0, 9, (20, 3))).astype(float)
    assert 0.0999999 < np.abs(actions).max() <= 0.1


@pytest.mark.parametrize(
    "wrappers",
    [
        "plant.Celsius,plant.Kilowatts,NormalizeObservation",
        pytest.param("NormalizeObservation,plant.Dimmer", marks=pytest.mark.long),
    ],
)
def test_wrappers_are_inside_the_file(wrappers):
    run = trained(f"env=plant:PlantOven-v0 env.wrappers=[{wrappers}] {A2C}")
    assert "Outside: nothing" in exported(run)
    raw = np.random.default_rng(0).uniform(350, 550, (50, 2)).astype(np.float32)
    expected, _ = run.policy().predict(raw, deterministic=True)
    assert np.ptp(expected) > 100
    np.testing.assert_allclose(actions_of_program(raw), expected, rtol=1e-5)


@pytest.mark.long
def test_a_wrapper_that_c_cannot_hold_is_refused_or_named_in_the_header():
    run = trained(f"env=plant:PlantOven-v0 env.wrappers=[plant.Cubed] {A2C}")
    with pytest.raises(InputError, match=r"under Cubed.*partial=true"):
        export(run, "policy.c")
    exported(run, partial=True)
    assert "for you to apply: plant.Cubed." in Path("policy.c").read_text()


class Meter(units.Slider):
    """Reads a million and a bit, in floats. The mean of its readings lies between two floats."""

    def __init__(self):
        super().__init__(shift=1e6)
        self.observation_space = spaces.Box(0, 2e6, (2,))

    def show(self, point, target):
        return super().show(point, target).astype(np.float32)


class Parked(units.Slider):
    """Shows a target that never moves, and that no float equals."""

    def show(self, point, target):
        return np.array([point, 0.1])


def plain_model(env):
    """Save a model of plain SB3, with a normaliser that assumes nothing about the units."""
    normalizer = VecNormalize(make_vec_env(lambda: gym.make(env), seed=0), epsilon=1e-20)
    normalizer.obs_rms.count = 1e-30
    sb3.A2C("MlpPolicy", normalizer, seed=0, policy_kwargs={"ortho_init": False}).learn(20).save(
        "model.zip"
    )
    normalizer.save("vecnormalize.pkl")


gym.register("Meter-v0", Meter)
gym.register("Parked-v0", Parked)
gym.register("Clock-v0", units.Slider, kwargs={"shift": 1.7e9})


@pytest.mark.parametrize("env", ["Meter-v0", "Parked-v0"])
def test_the_normaliser_does_not_magnify_rounding(capsys, env):
    plain_model(env)
    command.main(["model.zip", f"env={env}", "out=policy.c"])
    assert float(re.search(r"within (\S+)", capsys.readouterr().out)[1]) < 1e-6


@pytest.mark.long
def test_observations_that_floats_cannot_hold_need_doubles(monkeypatch):
    plain_model("Clock-v0")
    words = ["model.zip", "env=Clock-v0", "out=policy.c"]
    with pytest.raises(InputError, match="Add double=true"):
        command.main(words)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Add double=true"):
        patch.setenv("PATH", "")
        command.main(words)
    assert not Path("policy.c").exists()
    command.main([*words, "double=true"])
    assert_no_warnings()
    assert np.ptp(actions_of_program([[1.7e9, 1.7e9], [1.7e9 + 1, 1.7e9]], "double")) > 0.01


@pytest.mark.long
def test_frames_that_were_stacked_after_normalising_take_the_episodes_step():
    normalizer = VecNormalize(make_vec_env(plant.Lamp, 2, seed=0))
    model = sb3.A2C("MlpPolicy", VecFrameStack(normalizer, 3), policy_kwargs={"net_arch": []})
    model.learn(50).policy.action_net.weight.data[:] = torch.tensor([[0.0, 0, 0], [1, 1, 9]])
    model.save("model.zip")
    normalizer.save("vecnormalize.pkl")
    command.main(["model.zip", "env=plant:PlantLamp-v0", "env.frame_stack=3", "out=policy.c"])
    assert actions_of_program([[0, 0, 704, 0], [0, 0, 704, 2]]).tolist() == [[1], [0]]


def test_without_a_working_compiler_the_file_says_that_it_is_unchecked(monkeypatch, capsys):
    plain_model("Slider-v0")
    words = ["model.zip", "env=Slider-v0", "out=policy.c"]
    monkeypatch.setenv("CC", shutil.which("false"))
    command.main(words)
    assert "its actions were the policy's" in capsys.readouterr().out  # cc has stood in
    checked = Path("policy.c").read_text()
    monkeypatch.setenv("PATH", "")
    command.main(words)
    assert "Checked: no. The file is unchecked" in capsys.readouterr().out
    unchecked = Path("policy.c").read_text()
    assert "UNCHECKED" in unchecked
    assert "UNCHECKED" not in checked
    assert unchecked.partition("#include")[2] == checked.partition("#include")[2]


@pytest.mark.long
def test_a_file_that_acts_differently_is_not_written(monkeypatch):
    run = trained(f"env=cartpole algo=dqn algo._target_=user_code.Contrary {OFF_POLICY}")
    with pytest.raises(RunError, match="acts differently from the trained one"):
        export(run, "policy.c")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"predict\(\) of its own.*Install gcc"):
        export(run, "policy.c")
    assert not Path("policy.c").exists()


class Doubled(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


class Timid(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return 0 * super()._predict(observation, deterministic)


def test_other_networks_are_refused_and_pointed_to_onnx():
    from sb3_contrib import RecurrentPPO

    def hook(policy):
        policy.action_net.register_forward_hook(lambda layer, inputs, output: -output)

    plain = odd_envs.Spaces()
    for obstacle, env, options in [
        ("an LSTM", plain, {"algorithm": RecurrentPPO, "policy": "MlpLstmPolicy"}),
        ("convolutions", units.Camera(is_dict=True), {}),
        ("extractor of its own, Doubled", plain, {"features_extractor_class": Doubled}),
        ("Timid._predict", plain, {"policy": Timid}),
        ("type Tanhshrink", plain, {"activation_fn": nn.Tanhshrink}),
        ("a hook", plain, {"edit": hook}),
    ]:
        with pytest.raises(InputError, match=f"{obstacle}.* ONNX instead: out=policy.onnx"):
            export_untrained(env, **options)
