"""rlx relies on some of SB3's private names. These tests say which, and keep them in one place."""

import ast
import functools
import inspect
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.noise import NormalActionNoise

import rlx

SOURCE = Path(rlx.__file__).parent
ADAPTERS = "agents/", "algorithms/sb3/", "envs/vec_env.py"

# The private attributes of each class, and its private methods with their parameters.
PRIVATE_NAMES = {
    "PPO": [
        "_current_progress_remaining",
        "_custom_logger",
        "_episode_num",
        "_last_episode_starts",
        "_last_obs",
        "_last_original_obs",
        "_logger",
        "_n_updates",
        "_num_timesteps_at_start",
        "_total_timesteps",
        "_excluded_save_params()",
        "_get_torch_save_params()",
        "_init_callback(callback, progress_bar)",
        "_setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)",
        "_setup_model()",
        "_update_current_progress_remaining(num_timesteps, total_timesteps)",
        "_update_info_buffer(infos, dones)",
        "_update_learning_rate(optimizers)",
    ],
    "DQN": [
        "_n_calls",
        "_on_step()",
        "_sample_action(learning_starts, action_noise, n_envs)",
        "_store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)",
    ],
    "RecurrentPPO": ["_last_lstm_states"],
    "RecurrentRolloutBuffer": ["_get_samples(batch_inds, env_change, env)"],
    "ARS": ["_do_one_update(callback, async_eval)"],
    "ActorCriticPolicy": [
        "_predict(observation, deterministic)",
        "_get_action_dist_from_latent(latent_pi)",
        "_build(lr_schedule)",
        "_get_constructor_parameters()",
    ],
    "StateDependentNoiseDistribution": ["_latent_sde"],
    "NormalActionNoise": ["_sigma"],
    "BaseCallback": [
        "_init_callback()",
        "_on_rollout_end()",
        "_on_rollout_start()",
        "_on_step()",
        "_on_training_end()",
        "_on_training_start()",
    ],
}


@functools.cache
def example(kind):
    match kind:
        case "PPO":
            model = stable_baselines3.PPO("MlpPolicy", "Pendulum-v1", use_sde=True, device="cpu")
            model.set_logger(stable_baselines3.common.logger.Logger(None, []))
            return model
        case "DQN":
            return stable_baselines3.DQN("MlpPolicy", "CartPole-v1", buffer_size=10, device="cpu")
        case "RecurrentPPO":
            return sb3_contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", device="cpu")
        case "RecurrentRolloutBuffer":
            return example("RecurrentPPO").rollout_buffer
        case "ARS":
            return sb3_contrib.ARS("LinearPolicy", "CartPole-v1", device="cpu")
        case "ActorCriticPolicy":
            return example("PPO").policy
        case "StateDependentNoiseDistribution":
            example("PPO").predict(np.zeros(3))
            return example("PPO").policy.action_dist
        case "NormalActionNoise":
            return NormalActionNoise(0, 1)
        case "BaseCallback":
            return ConvertCallback(None)


def is_private(name):
    return isinstance(name, str) and name.isidentifier() and name[0] == "_" and name[-1] != "_"


def private_names_used(path):
    """Those that a file reads from other objects, holds as text, or overrides in SB3's classes."""
    tree = ast.parse(path.read_text())
    imported = {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("stable_b", "sb3_contrib"))
        for alias in node.names
    }
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            names.add(node.attr)
        elif isinstance(node, ast.Constant):
            names.add(node.value)
        elif imported & {ast.unparse(base).split(".")[0] for base in getattr(node, "bases", [])}:
            names |= {part.name for part in node.body if isinstance(part, ast.FunctionDef)}
    return set(filter(is_private, names))


@functools.cache
def private_names_of_sb3():
    names = set()
    for package in stable_baselines3, sb3_contrib:
        for path in Path(package.__file__).parent.rglob("*.py"):
            if "envs" in path.parts[-3:] or path.name == "atari_wrappers.py":
                continue  # SB3's environments and wrappers use the names of Gymnasium's.
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
                    names.add(node.attr)
    return set(filter(is_private, names))


@functools.cache
def uses():
    """SB3's private names in each of rlx's files."""
    return {
        path.relative_to(SOURCE).as_posix(): private_names_used(path) & private_names_of_sb3()
        for path in SOURCE.rglob("*.py")
    }


@pytest.mark.parametrize("kind", PRIVATE_NAMES)
def test_sb3_still_has_the_private_names_that_rlx_uses(kind):
    problems = []
    for entry in PRIVATE_NAMES[kind]:
        name, is_method, _ = entry.partition("(")
        if not hasattr(example(kind), name):
            problems.append(f"{kind}.{name} is gone")
        elif is_method:
            parameters = ", ".join(inspect.signature(getattr(example(kind), name)).parameters)
            if entry != f"{name}({parameters})":
                problems.append(f"{kind}.{entry} is now {name}({parameters})")
    version = stable_baselines3.__version__
    assert not problems, f"In SB3 {version}, {'; '.join(problems)}. Update rlx/algorithms/sb3."


def test_private_names_stand_only_in_the_adapters():
    outside = {path: names for path, names in uses().items() if not path.startswith(ADAPTERS)}
    assert {path: names for path, names in outside.items() if names} == {}


def test_every_private_name_in_the_adapters_is_listed_here():
    listed = {entry.partition("(")[0] for entries in PRIVATE_NAMES.values() for entry in entries}
    used = set().union(*(names for path, names in uses().items() if path.startswith(ADAPTERS)))
    assert used == listed


def test_no_object_has_its_class_replaced():
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr == "__class__":
                assert not isinstance(node.ctx, ast.Store), f"{path}:{node.lineno}"
