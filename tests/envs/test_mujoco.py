"""Native MuJoCo gives Gymnasium's episodes bit for bit, or says why it cannot."""

import dataclasses
import functools
import sys

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from commands import assert_same_run, record, rows
from gymnasium.envs.mujoco import hopper_v5, humanoid_v5
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv
from gymnasium.wrappers import TimeLimit

from rlx.config.environments import GymConfig
from rlx.envs.families import mujoco as family
from rlx.envs.mujoco_tasks import TASKS
from rlx.envs.vector.base import qualified_name
from rlx.errors import InputError


def config(env_id="Hopper-v5", **keys):
    return GymConfig(family="mujoco", id=env_id, **keys)


def both(env, count, threads=1):
    seeds = range(count)
    return family.make_native_env(env, seeds, threads), family.make_vector_env(env, seeds, 1)


def bits(value):
    """A step or a part of one, in a form for which == sees dtypes and the sign of a zero."""
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [bits(part) for part in value]
    if value is None:
        return None
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def play(env, count, steps, threads=1):
    """Compare every step, with actions of all kinds. Return `truncated` for each episode."""
    native, own = both(env, count, threads)
    indices, rng = range(count), np.random.default_rng(0)
    assert (native.observation_space, native.action_space) == (
        own.observation_space,
        own.action_space,
    )
    assert bits(native.reset(indices, indices)) == bits(own.reset(indices, indices))
    ours, theirs = [], []
    for number in range(steps):
        scale = rng.choice([0.0, 0.3, 1.0, 3.0], (count, 1)) * own.action_space.high
        actions = scale * rng.standard_normal(scale.shape)
        actions = actions.astype(rng.choice(["f4", "f8"]), order=rng.choice(["C", "F"]))
        reseeds = {0: 2**31 + number}
        for envs, results in (native, ours), (own, theirs):
            step = envs.step(actions, reseeds, with_infos=number % 3 == 0)
            results.append((step, envs.reset_infos(indices)))
            if number == steps // 2:
                results.append((None, envs.reset([count - 1], [7])))
    # Compared only now, to show that no step writes into the results of an earlier one.
    for number, (mine, reference) in enumerate(zip(ours, theirs, strict=True)):
        assert bits(mine) == bits(reference), f"step {number}"
    return [cut for step, _ in ours if step and step.ended for cut in step.ended.truncated]


@pytest.mark.parametrize("env_id", TASKS)
def test_every_task_equals_gymnasium(env_id):
    env = config(
        env_id,
        max_episode_steps=30,
        info_keys=["x_position", "reward_survive", "tendon_length", "is_success"],
        info_sums=["reward_ctrl", "x_velocity", "absent"],
    )
    assert family.native_obstacle(env) is None
    assert len(play(env, 4, 100, threads=2)) >= 8


@pytest.mark.long
@pytest.mark.parametrize("env_id", TASKS)
def test_long_episodes_equal_gymnasium_up_to_the_registered_limit(env_id):
    truncated = play(config(env_id), 3, 1_050)
    can_fall = env_id.startswith(("Ant", "Hopper", "Humanoid-", "Inverted", "Walker"))
    assert truncated
    assert all(truncated) != can_fall


@pytest.mark.parametrize("env_id", TASKS)
def test_the_comparison_upsets_no_simulation(capfd, fresh_comparison, env_id):
    assert family.native_obstacle(config(env_id)) is None
    assert "unstable" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("env_id", TASKS)
def test_one_copy_equals_gymnasium(env_id):
    assert play(config(env_id, max_episode_steps=8), 1, 20)


def test_a_fall_on_the_last_step_is_no_truncation():
    assert set(play(config("InvertedPendulum-v5", max_episode_steps=4), 8, 60)) == {True, False}


def test_the_double_pendulum_rounds_its_squares_as_gymnasium_does():
    # One square in a thousand differs between pow and a product, and fewer rewards do.
    assert play(config("InvertedDoublePendulum-v5"), 16, 400)


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Ant-v5"])
def test_a_paused_copy_stands_still_until_its_reset(env_id):
    native, own = both(config(env_id, max_episode_steps=5), 3)
    actions = np.ones((3, *own.action_space.shape))
    for envs in native, own:
        envs.reset([0, 2], [1, 2])
        envs.pause([1])
    start = native.task.qpos[1].copy()
    for _ in range(12):
        ours, theirs = native.step(actions), own.step(actions)
        assert bits(ours.ended) == bits(theirs.ended)
        assert bits(ours.observations[::2]) == bits(theirs.observations[::2])
    assert (native.task.qpos[1] == start).all()
    assert bits(native.reset([1], [3])) == bits(own.reset([1], [3]))
    for _ in range(6):
        assert bits(native.step(actions)) == bits(own.step(actions))


def test_many_copies_share_one_gymnasium_environment(monkeypatch):
    made, make = [], gym.make
    monkeypatch.setattr(gym, "make", lambda *args, **keys: made.append(args) or make(*args, **keys))
    native = family.make_native_env(config(), range(1_024), 2)
    native.reset(native.indices, [0] * 1_024)
    observations = native.step(np.ones((1_024, 3))).observations
    assert len(made) == 1
    assert len(np.unique(observations, axis=0)) == 1


def test_it_answers_for_its_wrappers_and_constants_and_names_a_remedy_for_the_rest():
    native, own = both(config(), 2)
    assert native.is_wrapped([1], qualified_name(TimeLimit)) == [True]
    assert native.is_wrapped([1], qualified_name(gym.wrappers.ClipAction)) == [False]
    assert native.get_attr([0, 1], "dt") == own.get_attr([0, 1], "dt")
    assert native.has_attr([0], "data") == [False]
    with pytest.raises(AttributeError, match=r"hardware\.vec=inline"):
        native.get_attr([0], "data")
    with pytest.raises(AttributeError, match=r"hardware\.vec=inline"):
        native.set_attr([0], "frame_skip", 1)


def test_mujocos_profiler_is_off_during_a_native_step_and_only_then():
    native, own = both(config("Ant-v5"), 1)
    for envs in native, own:
        envs.reset([0], [0])
        envs.step(np.zeros((1, 8)))
    timer = mujoco.mjtTimer.mjTIMER_STEP
    ours, theirs = native.task.batch.get_data(0), own.gym_envs()[0].unwrapped.data
    assert ours.timer[timer].number == theirs.timer[timer].number > 0
    assert ours.timer[timer].duration == 0 < theirs.timer[timer].duration


def test_actions_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"shape \(2, 1\), not \(2, 3\)"):
        family.make_native_env(config(), [0, 1], 1).step(np.zeros((2, 1)))


def test_a_sum_of_arrays_is_refused():
    native = family.make_native_env(config("Humanoid-v5", info_sums=["tendon_length"]), [0], 1)
    with pytest.raises(InputError, match="tendon_length is not a number"):
        native.step(np.zeros((1, 17)))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"wrappers": ["ClipAction"]}, "env.wrappers"),
        ({"kwargs": {"ctrl_cost_weight": 1.0}}, "env.kwargs"),
        ({"batched": True}, "env.batched"),
        ({"frame_stack": 2}, "env.frame_stack"),
        ({"action_repeat": 2}, "env.action_repeat"),
        ({"env_id": "Hopper-v4"}, "Hopper-v4, only Ant-v5, "),
        ({"env_id": "my_robots:Hopper-v5"}, "a module of your own"),
    ],
)
def test_what_needs_gymnasiums_objects_is_named(keys, words):
    assert words in family.native_obstacle(config(**keys))


@pytest.mark.parametrize(
    "change",
    [
        {"entry_point": "my_robots:HopperEnv"},
        {"entry_point": "gymnasium.envs.mujoco.hopper_v4:HopperEnv"},
        {"entry_point": "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv"},
        {"kwargs": {"terminate_when_unhealthy": False}},
        {"additional_wrappers": (gym.wrappers.ClipAction.wrapper_spec(),)},
    ],
)
def test_an_id_that_was_registered_anew_is_not_covered(monkeypatch, change):
    spec = dataclasses.replace(gym.spec("Hopper-v5"), **change)
    monkeypatch.setitem(gym.registry, "Hopper-v5", spec)
    assert "registered anew" in family.native_obstacle(config())


def test_a_new_registered_limit_is_followed(monkeypatch):
    monkeypatch.setattr(gym.spec("Swimmer-v5"), "max_episode_steps", 3)
    assert len(play(config("Swimmer-v5"), 2, 12)) >= 7


def test_a_patched_class_is_not_covered(monkeypatch):
    assert family.native_obstacle(config()) is None
    simulate = MujocoEnv.do_simulation
    patch = functools.wraps(simulate)(lambda *args: simulate(*args))
    monkeypatch.setattr(MujocoEnv, "do_simulation", patch)
    assert "MujocoEnv.do_simulation" in family.native_obstacle(config())
    monkeypatch.setattr(hopper_v5.HopperEnv, "is_healthy", property(lambda env: True))
    assert "HopperEnv.is_healthy" in family.native_obstacle(config())


def test_a_mujoco_without_batches_is_not_covered(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    assert "has no mujoco.batch" in family.native_obstacle(config())


@pytest.fixture
def fresh_comparison():
    family._plays_like_gymnasium.cache_clear()
    yield
    family._plays_like_gymnasium.cache_clear()


def test_a_gymnasium_that_rounds_differently_is_not_covered(monkeypatch, fresh_comparison):
    def centre(model, data):
        return (model.body_mass / model.body_mass.sum() @ data.xipos)[:2]

    monkeypatch.setattr(humanoid_v5, "mass_center", centre)
    assert "under Gymnasium 1." in family.native_obstacle(config("Humanoid-v5"))


@pytest.mark.parametrize("env_id", ["Ant-v5", "Hopper-v5", "Humanoid-v5", "Walker2d-v5"])
def test_a_gymnasium_with_other_ends_is_not_covered(monkeypatch, fresh_comparison, env_id):
    task_class = type(gym.make(env_id).unwrapped)
    monkeypatch.setattr(
        task_class,
        "_terminate_when_unhealthy",
        property(lambda env: False, lambda *_: None),
        raising=False,
    )
    monkeypatch.setattr(family, "_patched_method", lambda env_id: None)  # as for Gymnasium's own
    assert "as it plays here" in family.native_obstacle(config(env_id))


# Whole commands.

PPO = (
    *("env=hopper", "algo=ppo", "n_envs=4", "algo.n_steps=64", "algo.n_epochs=1"),
    *("env.info_keys=[x_position]", "env.info_sums=[reward_ctrl]"),
)


@pytest.mark.long
def test_a_run_is_the_same_under_both_back_ends_and_resumes_across_them(
    train, start, run, tmp_path
):
    reference = tmp_path / "reference"
    # A keyword at its default value keeps the task, and makes evaluation use Gymnasium's objects.
    own = "hardware.vec=inline", "eval.kwargs.healthy_reward=1.0"
    words = *PPO, "eval.episodes=14"
    # The run is long enough for each copy to be reseeded.
    inline = train(*words, *own, "total_timesteps=6144", into=reference).wait()
    assert "native" not in inline.stderr
    assert "native on" in train(*words, "total_timesteps=1024").wait().stderr
    for total, back_end in (4608, "inline"), (6144, "native"):
        said = start("resume", run, f"total_timesteps={total}", f"hardware.vec={back_end}").wait()
        assert back_end in said.stderr
        assert "not exact" not in said.stderr
    assert_same_run(run, reference)
    columns = "x_position", "reward_ctrl"
    assert rows(run, columns) == rows(reference, columns)
    assert record(run)["evaluation"] == record(reference)["evaluation"] > 0


@pytest.mark.long
def test_a_wrapper_turns_auto_away_from_native_and_refuses_a_request_for_it(train, tmp_path):
    words = *PPO, "total_timesteps=256", "env.wrappers=[RecordEpisodeStatistics]"
    refused = train(*words, "hardware.vec=native", into=tmp_path / "refused").wait(2)
    assert "hardware.vec=native does not cover env.wrappers." in refused.stderr
    assert "native on" not in train(*words).wait().stderr
