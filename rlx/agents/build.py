"""Building an SB3 model from a configuration."""

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rlx.agents.arguments import constructor_arguments, stock_class
from rlx.agents.fast import accelerate
from rlx.config.schema import TrainConfig


def build_model(config: TrainConfig, env: VecEnv, device: torch.device) -> BaseAlgorithm:
    algorithm, arguments = stock_class(config.algo), constructor_arguments(config.algo, env)
    normalize = config.normalize
    if normalize.obs or normalize.reward:
        env = VecNormalize(
            env,
            norm_obs=normalize.obs,
            norm_reward=normalize.reward,
            clip_obs=normalize.clip_obs,
            clip_reward=normalize.clip_reward,
            gamma=config.algo.gamma,
        )
    if config.fast:
        algorithm, arguments = accelerate(algorithm, arguments, env, device)
    # Orthogonal initialisation rounds differently on each number of threads.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        model = algorithm(env=env, seed=config.seed, device=device, **arguments)
    finally:
        torch.set_num_threads(threads)
    model.set_logger(Logger(folder=None, output_formats=[]))
    return model
