"""A saved policy maps a raw observation to the action that the environment got, or is refused."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import plant
import pytest
from commands import QUICK

import rlx
from rlx.config.environments import GymConfig
from rlx.envs.families.gym import make_env
from rlx.envs.state import load_state
from rlx.errors import InputError
from rlx.policies.loading import find_policy

onnxruntime = pytest.importorskip("onnxruntime", reason="needs [export]")

SMALL = *QUICK, "algo=a2c", "total_timesteps=20", "algo.policy_kwargs.ortho_init=false"
RESCALE = "{RescaleAction:{min_action:-1.0,max_action:1.0}}"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(wrappers, *words, env="Oven"):
    return rlx.train(*SMALL, f"env=plant:Plant{env}-v0", f"env.wrappers=[{wrappers}]", *words)


def exported(run, **options):
    from rlx.policies.export import export

    result = export(find_policy([run.path], "latest", []), 1, 5, **options)
    return onnxruntime.InferenceSession(result.content), result.outside


def as_in_training(run, seeds):
    """Raw first observations, and the powers that reach the oven through training's wrappers."""
    env, model = make_env(GymConfig(**run.config["env"])), run.policy(partial=True).model
    state = run.path / "env_state.pkl"
    load_state(env, state.read_bytes() if state.exists() else None, frozen=True)
    powers = []
    for seed in seeds:
        env.step(model.predict(env.reset(seed=seed)[0], deterministic=True)[0])
        powers.append(env.unwrapped.power)
    oven = plant.Oven(**run.config["env"]["kwargs"])
    return np.array([oven.reset(seed=seed)[0] for seed in seeds]), np.array(powers)


@pytest.mark.parametrize(
    "wrappers",
    [
        f"{RESCALE},NormalizeObservation",
        "plant.Celsius,plant.Shaping,plant.Kilowatts,NormalizeObservation,NormalizeReward",
        "NormalizeObservation,{DtypeObservation:{dtype:float64}},plant.Dimmer",
    ],
    ids=["Gymnasium's", "the user's", "a table"],
)
def test_wrappers_that_are_functions_are_part_of_the_policy(wrappers):
    run = trained(wrappers)
    raw, powers = as_in_training(run, range(20))
    assert np.ptp(powers) > 100
    policy = run.policy()
    np.testing.assert_allclose(policy.predict(raw, deterministic=True)[0], powers, rtol=1e-5)
    np.testing.assert_allclose(policy.predict(raw[0], deterministic=True)[0], powers[0], rtol=1e-5)
    (actions,) = exported(run)[0].run(["action"], {"observation": raw})
    np.testing.assert_allclose(actions, powers, rtol=1e-4)


def test_a_function_that_onnx_cannot_hold_is_refused_by_name():
    run = trained("plant.Celsius,plant.Cubed")
    raw, powers = as_in_training(run, range(5))
    np.testing.assert_allclose(run.policy().predict(raw, deterministic=True)[0], powers, rtol=1e-5)
    with pytest.raises(InputError, match=r"under Cubed.*partial=true"):
        exported(run)
    assert exported(run, partial=True)[1] == ["plant.Cubed"]


@pytest.mark.parametrize("wrapper", ["Ramp", "Peeking", "Differences"])
def test_a_wrapper_with_a_memory_is_refused_or_left_to_the_caller(wrapper):
    run = trained(f"plant.{wrapper},NormalizeObservation")
    with pytest.raises(InputError, match=f"under {wrapper}, .*partial=True"):
        run.policy()
    policy, oven = run.policy(partial=True), plant.Oven()
    assert policy.outside == [f"plant.{wrapper}"]
    env = policy.wrap(oven)
    env.step(policy.predict(env.reset(seed=3)[0], deterministic=True)[0])
    np.testing.assert_allclose(oven.power, as_in_training(run, [3])[1][0], rtol=1e-5)


def test_a_wrappers_own_running_mean_goes_with_the_policy():
    run = trained("plant.Centring", "total_timesteps=400", "hardware.vec=inline", env="Lamp")
    lamp = plant.Lamp()
    observation, _ = run.policy(partial=True).wrap(lamp).reset(seed=0)
    # With no history, a reading would be its own mean.
    assert observation[0] == pytest.approx(4 * lamp.is_on - 2, abs=0.8)


def test_predict_names_a_missing_frame_stack():
    policy = trained("plant.Kilowatts", "env.frame_stack=3").policy()
    with pytest.raises(InputError, match="the last 3 observations joined"):
        policy.predict(np.float32([450, 450]))
    assert 1000 <= policy.predict(policy.wrap(plant.Oven()).reset(seed=0)[0])[0] <= 3000


def test_statistics_inside_a_factory_go_with_the_policy():
    run = rlx.train(*SMALL, env=lambda: gym.wrappers.NormalizeObservation(plant.Lamp()))
    (normalize,) = run.policy().wrappers.observations
    assert abs(normalize(np.float32([702]))) < 1


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int8"])
def test_integers_are_exported_in_their_own_type(dtype):
    space = gym.spaces.Box(0, 100, (2,), dtype)

    def make():
        env = gym.wrappers.TransformAction(plant.Oven(), lambda x: x, space)
        return gym.wrappers.TransformObservation(env, lambda x: (x - 400).astype(dtype), space)

    session, _ = exported(rlx.train(*SMALL, "normalize.obs=true", env=make))
    declared = *session.get_inputs(), *session.get_outputs()
    assert [tensor.type for tensor in declared] == [f"tensor({dtype})"] * 2


def test_an_environment_that_lacks_the_wrappers_of_training_is_refused():
    run = trained("plant.Celsius,plant.Shaping", "env.action_repeat=2")
    shutil.copy(run.path / "model.zip", "alone.zip")
    remedy = r"under Celsius, .* Add 'env.wrappers=\[plant.Celsius,plant.Shaping\]'"
    oven = "env=plant:PlantOven-v0"
    for archive in run.path / "model.zip", Path("alone.zip"):
        with pytest.raises(InputError, match=remedy):
            find_policy([archive], "latest", [oven]).load()
        with pytest.raises(InputError, match=remedy):
            rlx.train(*SMALL, oven, f"init={archive}")
        with pytest.raises(InputError, match=r"Add env.action_repeat=2"):
            find_policy([archive], "latest", [oven, "env.wrappers=[plant.Celsius]"]).load()
    with pytest.raises(InputError, match="under Celsius"):
        find_policy([run.path], "latest", ["env.wrappers=[]"]).load()
    assert trained("plant.Celsius", "env.action_repeat=2", f"init={run.path}").state == "finished"


def test_a_subclass_and_its_state_go_with_the_policy():
    subclass, still = "algo._target_=plant.Inverting", "algo.learning_rate=0"
    run = trained("", subclass, still, "algo.ent_coef=0.5", env="Lamp")
    lamp, raw = "env=plant:PlantLamp-v0", np.float32([700])
    network = run.policy().model.policy.predict(raw, deterministic=True)[0]
    moved = find_policy([run.path / "model.zip"], "latest", [lamp]).load()
    assert moved.predict(raw, deterministic=True)[0] == 1 - network

    seen = []

    def look(variables, _):
        seen.append((variables["self"].inverts, variables["self"].ent_coef))
        return True

    rlx.train(*SMALL, lamp, subclass, f"init={run.path}", callbacks=[look])
    assert seen[0] == (True, 0.0)
    with pytest.raises(InputError, match=r"Add algo._target_=plant.Inverting"):
        rlx.train(*SMALL, lamp, f"init={run.path}")
    shutil.copy(run.path / "model.zip", "alone.zip")
    with pytest.raises(InputError, match=r"algorithm_state\.pkl"):
        find_policy([Path("alone.zip")], "latest", [lamp]).load()


@pytest.mark.parametrize("function", ["plant.right_answer", "hint"])
def test_a_masking_wrapper_takes_its_function_by_name(function):
    wrapper = f"{{ActionMasker:{{action_mask_fn:{function}}}}}"
    run = trained(wrapper, "algo=maskable_ppo", "algo.n_steps=20", "algo.batch_size=20", env="Lamp")
    assert set(run.episodes().r) == {4}
    with pytest.raises(InputError, match="action_masks="):
        run.policy().predict(np.float32([700]))
    with pytest.raises(InputError, match="needs masks"):
        find_policy([run.path], "latest", ["env.wrappers=[]"]).load()


@pytest.mark.parametrize("repeat", [1, 2])
def test_a_vector_reward_is_scored_where_it_first_becomes_a_number(repeat):
    wrappers = "plant.Celsius,plant.Weighing,{ClipReward:{min_reward:0,max_reward:0.1}}"
    run = trained(wrappers, f"env.action_repeat={repeat}", env="TwoRewards")
    assert set(run.episodes().r) == {5 * 1.5}
