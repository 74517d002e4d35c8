"""The script one would write without rlx: plain_script.py CASE sb3|sbx dummy|subproc THREADS"""

import importlib
import sys
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from speed.cases import CASES, DEVICE, Case
from speed.own_code import Extractor, Watcher
from speed.own_environments import Swarm
from speed.stopwatch import pause_every
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

_CONTRIB = {
    "tqc": "TQC",
    "qrdqn": "QRDQN",
    "maskable_ppo": "MaskablePPO",
    "recurrent_ppo": "RecurrentPPO",
}


class SwarmVecEnv(VecEnv):
    """The batched simulator for SB3, with no more work for each copy than SB3 needs."""

    def __init__(self, num_envs: int) -> None:
        self.swarm = Swarm(num_envs)
        super().__init__(num_envs, Swarm.single_observation_space, Swarm.single_action_space)

    def reset(self) -> Any:
        return self.swarm.reset(seed=0)[0].copy()

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        state, rewards, lost, late, info = self.swarm.step(self.actions)
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        for index in np.flatnonzero(lost | late):
            final = info["final_obs"][index]
            infos[index] = {"terminal_observation": final, "TimeLimit.truncated": not lost[index]}
        return state.copy(), rewards, lost | late, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.swarm, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    close = set_attr = env_method = lambda *_: None


def build(case: Case, library: str, vec: str) -> Any:
    vec_env_cls: Any = {"dummy": DummyVecEnv, "subproc": SubprocVecEnv}[vec]
    if case.atari:
        env = make_atari_env(f"ale_py:{case.env_id}", case.n_envs, seed=0, vec_env_cls=vec_env_cls)
        env = VecFrameStack(env, 4)
    elif case.is_batched:
        env = VecMonitor(SwarmVecEnv(case.n_envs))
    else:
        env = make_vec_env(case.env_id, case.n_envs, seed=0, vec_env_cls=vec_env_cls)
    if case.normalize:
        env = VecNormalize(env)

    arguments = dict(case.arguments)
    if case.atari and case.algo == "a2c":
        optimizer = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}
        arguments["policy_kwargs"] = optimizer
    if "replay_buffer_class" in arguments:
        arguments["replay_buffer_class"] = HerReplayBuffer
    if case.has_extractor:
        arguments["policy_kwargs"] = {"features_extractor_class": Extractor}
    policy = "CnnPolicy" if case.atari else "MlpPolicy"
    if isinstance(env.observation_space, spaces.Dict):
        policy = "MultiInputPolicy"
    if case.algo == "recurrent_ppo":
        policy = policy.replace("Policy", "LstmPolicy")
    module = "sb3_contrib" if case.algo in _CONTRIB else "stable_baselines3"
    classes = importlib.import_module("sbx" if library == "sbx" else module)
    algorithm = getattr(classes, _CONTRIB.get(case.algo, case.algo.upper()))
    return algorithm(policy, env, seed=0, device=DEVICE, **arguments)


if __name__ == "__main__":
    name, library, vec, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    pause_every(CASES[name].window)
    build(CASES[name], library, vec).learn(
        10_000_000, Watcher() if CASES[name].has_callback else None
    )
