"""Export a saved policy as ONNX or as C, and check the result by playing episodes with it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Literal

import gymnasium as gym

from rlx.algorithms.policy import Policy
from rlx.algorithms.sb3.mlp import read_mlp
from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.envs.families import family_module
from rlx.envs.quick_check import trial_backend
from rlx.envs.seeding import evaluation_seed, seeded_global_rng
from rlx.envs.state import load_state
from rlx.envs.vector.first_copy import FirstCopy
from rlx.envs.vector.pool import EnvPool
from rlx.envs.wrappers import with_step_limit
from rlx.policies.export_c import export_c
from rlx.policies.export_check import Export, ExportCheck, Interface
from rlx.policies.export_wrappers import can_export
from rlx.policies.loading import SavedPolicy


def export(
    saved: SavedPolicy,
    episodes: int,
    max_steps: int,
    *,
    language: Literal["onnx", "c"] = "onnx",
    partial: bool = False,
    double: bool = False,
) -> Export:
    """Convert the deterministic policy, and check it on `episodes` of at most `max_steps` steps.

    With `partial`, a wrapper that the policy needs may stay outside the file. With `double`, a C
    function takes and gives doubles.
    """
    config = saved.config
    remedy = None if partial else "Add partial=true for a file that leaves that to its user."
    seeds = [evaluation_seed(config.seed, episode) for episode in range(episodes)]
    with saved.playing() as loaded:
        # A network that C cannot hold is refused first, since no other remedy would help.
        mlp = read_mlp(loaded.model.policy) if language == "c" else None
        policy = saved.for_raw_env(loaded, remedy, can_export)
        with (
            seeded_global_rng(seeds[0]),
            _deployment_env(config, policy) as env,
            # Entered last, since the environment's module may turn warnings into errors.
            warnings.catch_warnings(action="ignore"),
        ):
            interface = Interface(policy, env.observation_space, env.action_space)
            check = ExportCheck(interface, env, seeds, max_steps)
            if mlp:
                return export_c(interface, mlp, check, config.env.env_id, double=double)
            from rlx.policies.export_onnx import export_onnx  # needs the extra

            return export_onnx(interface, check, config.env.env_id)


@contextlib.contextmanager
def _deployment_env(config: TrainConfig, policy: Policy) -> Iterator[gym.Env]:
    """Yield the environment as the file's user has it: with only the wrappers that stay outside."""
    if not isinstance(config.env, GymConfig):
        backend = trial_backend(config.env, config.hardware)
        with FirstCopy(EnvPool(config.env, 1, backend)) as env:
            yield env
        return
    with family_module(config.env).make_raw_env(config.env) as raw:
        raw.reset(seed=0)  # load_state_dict may need what a reset sets up
        load_state(raw.unwrapped, policy.env_state)
        yield with_step_limit(policy.wrap(raw), config.env.max_episode_steps)
