"""Spaces that SB3 cannot take are adapted, in training and wherever the policy is used."""

import base64
import json
import pickletools
import zipfile

import numpy as np
import pytest
from commands import all_rows, assert_same_run, odd, record, scalars
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from odd_envs import Spaces
from stable_baselines3 import A2C, SAC
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import rlx
from rlx.envs.adaptation import ActionAdapter, Adaptation, adapt, is_text, leaves
from rlx.envs.wrappers import FrameStack

SHORT = "algo=a2c", "total_timesteps=60"
SEEDED = {"derandomize": True, "deadline": None, "database": None}

shapes = st.sampled_from([(), (1,), (3,), (1, 1), (2, 3)])
starts, sizes = st.integers(-5, 5), st.integers(1, 4)
bounds = st.sampled_from([(-1, 1), (-0.1, 0.3), (0, 1e4), (2, 2), (-7.3, 0.1)])
float_boxes = st.builds(
    lambda ends, shape, dtype: spaces.Box(dtype(ends[0]), dtype(ends[1]), shape, dtype),
    bounds,
    shapes,
    st.sampled_from([np.float32, np.float64, np.float16]),
)
integer_types = st.sampled_from([np.int64, np.int32, np.int8])
numeric = st.one_of(
    float_boxes,
    st.builds(lambda a, n, s, t: spaces.Box(a, a + n, s, t), starts, sizes, shapes, integer_types),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), sizes, starts),
    st.builds(
        lambda n, start, s, t: spaces.MultiDiscrete(np.full(s, n), t, start=np.full(s, start)),
        sizes,
        starts,
        shapes.filter(len),
        integer_types,
    ),
    st.builds(spaces.MultiBinary, sizes | shapes.filter(len)),
)
images = st.sampled_from(
    [
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Box(0, 255, (36, 40), np.uint8),
        spaces.Box(-1, 1, (36, 36, 1)),
        spaces.Box(0, 255, (2, 36, 36), np.float64),
    ]
)


def nestings(leaf):
    keys = st.sampled_from(["a", "b", "a.b", "a_b", "a/b", "keys", "type"])

    def around(part):
        pairs = st.tuples(keys, part, keys, part)
        return (
            part
            | st.tuples(part, part).map(spaces.Tuple)
            | pairs.map(lambda items: spaces.Dict({items[0]: items[1], items[2]: items[3]}))
        )

    return around(around(leaf))


@settings(max_examples=60, **SEEDED)
@given(nestings(numeric | images | st.just(spaces.Text(3))), nestings(numeric))
def test_sb3_trains_on_any_spaces_and_sends_only_legal_actions(observes, acts):
    assume(not all(is_text(leaf) for _, leaf in leaves(observes)))
    env = adapt(Spaces(observes, acts), images=True)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    models = [A2C(policy, env, seed=0, policy_kwargs={"log_std_init": 1})]
    if isinstance(env.action_space, spaces.Box):
        # Its random actions are scaled, and noise drives some to the very bounds.
        noise = NormalActionNoise(np.zeros(env.action_space.shape), np.ones(env.action_space.shape))
        models.append(SAC(policy, env, seed=0, buffer_size=20, action_noise=noise))
    for model in models:
        assert [episode["r"] for episode in model.learn(10).ep_info_buffer] == [10]
    assert env.reset(seed=0)[0] in env.observation_space


@settings(max_examples=150, **SEEDED)
@given(nestings(numeric | images), nestings(numeric))
def test_a_batch_is_adapted_like_its_single_values(observes, acts):
    adaptation = Adaptation(**Adaptation(observes, acts, images=True).recipe)
    for source, target, convert in [
        (observes, adaptation.observation.space, adaptation.observation),
        (adaptation.action.space, acts, adaptation.action),
    ]:
        source.seed(0)
        singles = [source.sample() for _ in range(3)]
        stacked = convert(concatenate(source, singles, create_empty_array(source, 3)))
        for one, of_stack in zip(singles, iterate(batch_space(target, 3), stacked), strict=True):
            np.testing.assert_equal(of_stack, convert(one))


def test_adapted_actions_map_onto_the_whole_declared_space():
    whole = ActionAdapter(spaces.Box(-2, 1, (1,), np.int64))
    assert whole(np.linspace(-1, 1, 8)[:, None]).ravel().tolist() == [-2, -2, -1, -1, 0, 0, 1, 1]
    mixed = ActionAdapter(spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(10, 20, (1,))]))
    assert mixed(np.float32([-1, 0.9, 0.2, 0.5])) == (6, 17.5)
    grid = ActionAdapter(spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 10], [20, 30]]))
    assert grid(np.array([1, 2, 3, 0])).tolist() == [[1, 12], [23, 30]]


def test_spaces_that_sb3_takes_are_left_alone():
    env = Spaces(
        spaces.Dict(a=spaces.Box(0, 255, (36, 36, 3), np.uint8)), spaces.Box(-2, 2, (2, 2))
    )
    assert adapt(env, images=True) is env
    for_own_network = Spaces("small_image")
    assert adapt(for_own_network, images=False) is for_own_network


@pytest.mark.parametrize("observes", ["plain", spaces.Box(0, 255, (9, 9, 1), np.uint8)])
def test_frames_are_stacked_as_sb3_stacks_them(observes):
    ours, theirs = (
        FrameStack(Spaces(observes), 3),
        VecFrameStack(DummyVecEnv([lambda: Spaces(observes)]), 3),
    )
    theirs.seed(4)
    np.testing.assert_equal(ours.reset(seed=4)[0], theirs.reset()[0])
    for _ in range(4):
        np.testing.assert_equal(ours.step(0)[0], theirs.step([0])[0][0])
    assert ours.observation_space == theirs.observation_space


@pytest.mark.parametrize(
    ("acts", "algo"),
    [
        ("start", "dqn"),
        pytest.param("starts", "ppo algo.n_steps=30 algo.batch_size=30", marks=pytest.mark.long),
        pytest.param("integer", "sac", marks=pytest.mark.long),
        pytest.param("grid", "a2c", marks=pytest.mark.long),
        pytest.param("tuple", "a2c hardware.vec=process", marks=pytest.mark.long),
    ],
)
def test_only_legal_actions_reach_the_environment(train, run, acts, algo):
    words = *odd(acts=acts), *f"algo={algo}".split(), "total_timesteps=120", "eval.episodes=2"
    assert train(*words).wait().stderr.count("Adapted for SB3: the policy acts in") == 1
    assert set(all_rows(run, ("r",))) == {(10,)}
    assert record(run)["evaluation"] == 10


def test_one_adaptation_serves_training_evaluation_video_and_the_policy(train, start, run):
    env = odd(observes="nested", acts="mixed")
    said = train(*env, *SHORT, "eval.episodes=2", "normalize.obs=true").wait().stderr
    assert "observation order is text, and is dropped" in said
    assert (set(all_rows(run, ("r",))), record(run)["evaluation"]) == ({(10,)}, 10)
    assert "score 10.00" in start("record", run).wait().stdout
    raw = Spaces("nested", "mixed")
    action, _ = rlx.load(run).policy().predict(raw.reset(seed=0)[0])
    assert action in raw.action_space
    assert "10.00 ± 0.00" in start("eval", run / "model.zip", *env, "episodes=2").wait().stdout


@pytest.mark.long
def test_an_adapted_model_opens_without_rlx(train, run):
    train(*odd(observes="nested", acts="mixed"), *SHORT).wait()
    saved = json.loads(zipfile.ZipFile(run / "model.zip").read("data"))["declared_spaces"]
    words = {str(op[1]) for op in pickletools.genops(base64.b64decode(saved[":serialized:"]))}
    assert "gymnasium.spaces.dict" in words
    assert not any(word.startswith(("rlx", "odd_envs")) for word in words)


@pytest.mark.long
def test_an_adapted_run_resumes_exactly(train, start, run, tmp_path):
    words = *odd(observes="small_image", acts="mixed"), "algo=a2c", "n_envs=2"
    train(*words, "total_timesteps=200", into=tmp_path / "whole").wait()
    train(*words, "total_timesteps=70").wait()
    assert "not exact" not in start("resume", run, "total_timesteps=200").wait().stderr
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.long
def test_a_run_from_before_adaptation_goes_on_without_it(train, start, run, tmp_path):
    env = odd("Mistaken", mistake="fractions", observes="bytes", acts="start")
    words = *env, "algo=a2c", "env.adapt=false"
    train(*words, "total_timesteps=200", into=tmp_path / "whole").wait()
    train(*words, "total_timesteps=70").wait()
    old = record(run) | {"format": 1}
    del old["config"]["env"]["adapt"]
    (run / "run.json").write_text(json.dumps(old))
    start("resume", run, "total_timesteps=200").wait()
    assert_same_run(run, tmp_path / "whole")
    assert min(all_rows(run, ("r",))) < (10,)


@pytest.mark.parametrize(
    ("observes", "extractor", "said"),
    [
        ("float_image", "NatureCNN", "is an image from 0 to 1, and is rounded to bytes"),
        ("unbounded_image", "FlattenExtractor", "An MLP reads the pixels of the observation"),
    ],
)
def test_a_float_image_gets_convolutions_or_the_reason_why_not(
    train, run, observes, extractor, said
):
    assert said in train(*odd(observes=observes), "algo=a2c", "total_timesteps=10").wait().stderr
    policy = rlx.load(run).policy()
    assert type(policy.model.policy.features_extractor).__name__ == extractor
    assert policy.predict(Spaces(observes).reset(seed=0)[0])[0] in (0, 1)


@pytest.mark.parametrize("env", ["Blackjack-v1", "minigrid:MiniGrid-Empty-5x5-v0"])
def test_well_known_environments_with_odd_spaces_train(train, run, env):
    train(f"env={env}", "algo=a2c", "total_timesteps=110").wait()
    assert all_rows(run)


@pytest.mark.parametrize(
    ("observes", "algo"), [("bytes", "ppo"), ("counts", "ppo"), ("bytes", "recurrent_ppo")]
)
@pytest.mark.long
def test_integer_observations_are_normalised_alike_for_acting_and_learning(
    train, run, observes, algo
):
    """With nothing learnt, the policy can differ from the one that acted only by its inputs."""
    keys = "normalize.obs=true algo.learning_rate=0 algo.n_steps=64 algo.n_epochs=1"
    keys += " algo.policy_kwargs.ortho_init=false total_timesteps=64"
    train(*odd(observes=observes), f"algo={algo}", *keys.split()).wait()
    assert scalars(run / "tensorboard")["train/approx_kl"][-1][1] == pytest.approx(0, abs=1e-7)
