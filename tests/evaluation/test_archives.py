"""Models that plain SB3 saved: their pickles are never run, and their normalisers are found."""

import base64
import functools
import io
import json
import os
import pickle
import sys
import types
import zipfile
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import plant
import pytest
import stable_baselines3 as sb3
import torch
from commands import QUICK
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rlx
from rlx.config.schema import HardwareConfig
from rlx.errors import InputError
from rlx.evaluation.scoring import evaluate
from rlx.policies.loading import find_policy
from rlx.policies.normalizer import find_normalizer

LAMP = "env=plant:PlantLamp-v0"
LINEAR = {"net_arch": []}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    (tmp_path / "work/best").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")


def lamps():
    return make_vec_env("plant:PlantLamp-v0", 2, seed=0)


def train_sb3(env, algorithm=sb3.A2C, policy="MlpPolicy", **options):
    if algorithm is sb3.DQN:
        options |= {"buffer_size": 100, "learning_starts": 1000}
    return algorithm(policy, env, seed=0, **{"policy_kwargs": LINEAR} | options).learn(50)


def score(archive, *words):
    saved = find_policy([Path(archive)], "latest", [LAMP, *words])
    inline = replace(saved.config, hardware=HardwareConfig(vec="inline"))
    return evaluate(replace(saved, config=inline), seed=0).summary.mean


def rewrite(path, pickles=(), weights=None):
    """Replace some of an archive's pickled attributes, or its policy's weights."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(members["data"])
    for name, pickled in dict(pickles).items():
        data[name] = {":serialized:": base64.b64encode(pickled).decode()}
    members["data"] = json.dumps(data)
    if weights:
        torch.save(weights, file := io.BytesIO())
        members["policy.pth"] = file.getvalue()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_normaliser_is_found_in_the_parent_folder_and_asked_for_once_it_is_gone():
    env = VecNormalize(lamps())
    model = train_sb3(env)
    model.policy.action_net.weight.data[:] = torch.tensor([[-9.0], [9.0]])
    model.save("best/best_model.zip")
    model.learn(30, reset_num_timesteps=False)
    env.save("statistics.pkl")
    assert score("best/best_model.zip") == 4

    os.mkdir("elsewhere")
    os.rename("statistics.pkl", "elsewhere/mine.pkl")
    with pytest.raises(InputError, match=r"trained under a VecNormalize.*vecnormalize=FILE"):
        score("best/best_model.zip")
    assert score("best/best_model.zip", "vecnormalize=elsewhere/mine.pkl") == 4
    assert score("best/best_model.zip", "vecnormalize=none") < 3
    words = *QUICK, LAMP, "algo=a2c", "algo.policy_kwargs.net_arch=[]", "total_timesteps=5"
    with pytest.raises(InputError, match="vecnormalize=FILE"):
        rlx.train(*words, "init=best/best_model.zip")
    run = rlx.train(*words, "init=best/best_model.zip", "vecnormalize=elsewhere/mine.pkl")
    assert list(run.policy().predict(np.float32([[700], [704]]), deterministic=True)[0]) == [0, 1]


@pytest.mark.parametrize("algorithm", [sb3.A2C, sb3.DQN])
@pytest.mark.parametrize("env_id", ["plant:PlantLamp-v0", "Acrobot-v1"])
def test_each_model_in_a_folder_gets_its_own_statistics_or_none(algorithm, env_id):
    train_sb3(make_vec_env(env_id, seed=0), algorithm).save("raw.zip")
    for seed, name in enumerate(["first", "second"]):
        env = VecNormalize(make_vec_env(env_id, seed=seed), clip_obs=0.5 + seed)
        train_sb3(env, algorithm).learn(10 * seed).save(f"{name}.zip")
        env.save(f"{seed}.pkl")
    found = [find_normalizer(Path(f"{name}.zip")) for name in ("raw", "first", "second")]
    assert found == [None, Path("0.pkl"), Path("1.pkl")]
    os.remove("0.pkl")
    with pytest.raises(InputError, match="vecnormalize=FILE"):
        find_normalizer(Path("first.zip"))


def test_frames_that_were_stacked_after_normalising_begin_as_zeros():
    inner = VecNormalize(lamps())
    model = train_sb3(VecFrameStack(inner, 3))
    # Old frames weigh little, unless they are as far out as a raw 0 is.
    model.policy.action_net.weight.data[:] = torch.tensor([[0.0, 0, 0], [1, 1, 9]])
    model.save("model.zip")
    inner.save("vecnormalize.pkl")
    assert score("model.zip", "env.frame_stack=3") == 4

    onnxruntime = pytest.importorskip("onnxruntime", reason="needs [export]")
    from rlx.policies.export import export

    saved = find_policy([Path("model.zip")], "latest", [LAMP, "env.frame_stack=3"])
    session = onnxruntime.InferenceSession(export(saved, 2, 4).content)
    inputs = {"observation": np.float32([[0, 0, 704]] * 2), "episode_step": np.array([0, 2])}
    assert list(session.run(["action"], inputs)[0]) == [1, 0]


def test_a_normaliser_of_some_dict_keys_survives_init_and_a_resume():
    def make():
        space = gym.spaces.Dict(a=plant.Lamp.observation_space, b=gym.spaces.Box(0, 1, (1,)))
        return gym.wrappers.TransformObservation(
            plant.Lamp(), lambda x: {"a": x, "b": np.float32([0.5])}, space
        )

    env = VecNormalize(make_vec_env(make), norm_obs_keys=["a"], epsilon=0.5)
    train_sb3(env, policy="MultiInputPolicy").save("model.zip")
    env.save("vecnormalize.pkl")
    words = *QUICK, "algo=a2c", "algo.policy_kwargs.net_arch=[]", "total_timesteps=5"
    run = rlx.resume(rlx.train(*words, "init=model.zip", env=make), "total_timesteps=10")
    normalizer = run.policy().normalizer
    assert (normalizer.norm_obs_keys, normalizer.epsilon) == (["a"], 0.5)


class Touching:
    def __reduce__(self):
        return os.mkdir, ("touched",)


def test_no_pickled_code_is_run():
    model = train_sb3(lamps())
    model.save("model.zip")
    names = "lr_schedule", "learning_rate", "clip_range", "_last_obs", "rollout_buffer_class"
    rewrite("model.zip", dict.fromkeys(names, pickle.dumps(Touching())))
    Path("vecnormalize.pkl").write_bytes(pickle.dumps(Touching()))
    policy = find_policy([Path("model.zip")], "latest", [LAMP]).load()
    assert torch.equal(policy.model.policy.action_net.weight, model.policy.action_net.weight)

    rewrite("model.zip", {"policy_kwargs": pickle.dumps({"activation_fn": Touching()})})
    with pytest.raises(InputError, match=r"algo.policy_kwargs.activation_fn=module.Name"):
        score("model.zip")
    assert not os.path.exists("touched")


def old_space(kind, **state):
    """A space as the old gym pickled it."""
    modules = {name: types.ModuleType(name) for name in ("gym", "gym.spaces")}
    cls = type(kind, (), {"__module__": "gym.spaces"})
    setattr(modules["gym.spaces"], kind, cls)
    vars(space := cls()).update(state, np_random=np.random.RandomState(0))
    with pytest.MonkeyPatch.context() as patch:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        return pickle.dumps(space, protocol=3).replace(b"numpy._core", b"numpy.core")


def test_a_model_of_sb3_1_acts_as_it_did():
    model = train_sb3(lamps(), policy_kwargs={"net_arch": {"pi": [6, 4], "vf": [6]}})
    model.save("model.zip")
    # Its first layer was shared, and its extractor had one name.
    names = {"policy_net.0": "shared_net.0", "policy_net.2": "policy_net.0"}
    weights = {
        functools.reduce(lambda text, old: text.replace(old, names[old]), names, name): tensor
        for name, tensor in model.policy.state_dict().items()
        if "value_net.0" not in name
    }
    low, high = np.float32([0]), np.float32([1000])
    options = {"net_arch": [6, {"pi": [4]}], "sde_net_arch": None, "activation_fn": torch.nn.Tanh}
    pickles = {
        "observation_space": old_space("Box", low=low, high=high, shape=(1,), dtype=low.dtype),
        "action_space": old_space("Discrete", n=2, shape=(), dtype=np.dtype(np.int64)),
        "policy_kwargs": pickle.dumps(options),
    }
    rewrite("model.zip", pickles, weights)
    loaded = find_policy([Path("model.zip")], "latest", [LAMP]).load().model
    inputs = torch.linspace(-2, 2, 9)[:, None]
    actual, expected = (m.policy.get_distribution(inputs).distribution for m in (loaded, model))
    assert torch.equal(actual.logits, expected.logits)


class Centring(FlattenExtractor):
    def forward(self, observations):
        return observations - 702


def test_the_users_classes_are_imported_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "own_layers", module := types.ModuleType("own_layers"))
    monkeypatch.setattr(Centring, "__module__", "own_layers")
    module.Centring = Centring
    activation = functools.partial(torch.nn.LeakyReLU, 0.5)

    def save(extractor):
        options = LINEAR | {"features_extractor_class": extractor, "activation_fn": activation}
        model = train_sb3(lamps(), policy_kwargs=options)
        model.policy.action_net.weight.data[:] = torch.tensor([[-9.0], [9.0]])
        model.save("model.zip")

    save(Centring)
    assert score("model.zip") == 4

    # A class in the training script is pickled whole.
    save(type("InScript", (Centring,), {"__module__": "__main__"}))
    key = "algo.policy_kwargs.features_extractor_class"
    with pytest.raises(InputError, match=f"the class InScript as code.*{key}=module.Name"):
        score("model.zip")
    assert score("model.zip", f"{key}=own_layers.Centring") == 4
