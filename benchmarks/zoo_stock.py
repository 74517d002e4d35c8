"""Train as RL Zoo's script does, on stock SB3, with the values that rlx would take.

python benchmarks/zoo_stock.py FOLDER env=ID algo=NAME seed=N
"""

import sys
from pathlib import Path

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.arguments import constructor_arguments, stock_class
from rlx.config import resolve
from rlx.envs.families.gym import make_env


def main(folder: Path, words: list[str]) -> None:
    torch.set_num_threads(1)
    config = resolve(["recipe=zoo", *words])
    env = make_vec_env(lambda: make_env(config.env), config.n_envs, seed=config.seed)
    arguments, normalize = constructor_arguments(config.algo, env), config.normalize
    if normalize.obs or normalize.reward:
        gamma = arguments["gamma"]
        env = VecNormalize(env, norm_obs=normalize.obs, norm_reward=normalize.reward, gamma=gamma)
    model = stock_class(config.algo)(env=env, seed=config.seed, device="cpu", **arguments)
    model.learn(config.total_timesteps).save(folder / "model.zip")
    if isinstance(env, VecNormalize):
        env.save(str(folder / "vecnormalize.pkl"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
