"""Maskable PPO: PPO that asks its environments which actions are legal."""

from typing import Any

import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.old.ppo import ProximalPolicyOptimization


class FastMaskablePPO(ProximalPolicyOptimization, MaskablePPO):
    """Maskable PPO with a hand-written update."""

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        arguments = env, callback, rollout_buffer, n_rollout_steps
        if use_masking and is_masking_supported(env):
            return super().collect_rollouts(*arguments)
        return MaskablePPO.collect_rollouts(self, *arguments, use_masking)

    def _ask_for_masks(self, env: VecEnv, step: int) -> np.ndarray:
        buffer: Any = self.rollout_buffer
        buffer.action_masks[step] = get_action_masks(env).reshape(env.num_envs, -1)
        return buffer.action_masks[step] != 0

    def _stored_masks(self, samples: np.ndarray | slice) -> np.ndarray:
        buffer: Any = self.rollout_buffer
        return buffer.action_masks.reshape(-1, buffer.mask_dims)[samples] != 0
