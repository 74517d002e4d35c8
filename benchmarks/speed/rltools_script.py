"""RLtools on the same Python environment, with networks and batches of the same sizes.

rltools_script.py CASE
"""

import sys

import gymnasium as gym
import rltools
from speed.cases import CASES
from speed.stopwatch import pause_every

if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    if case.algo == "sac":
        algorithm, settings = rltools.SAC, {"STEP_LIMIT": 1_000_000}
    else:
        algorithm = rltools.PPO
        settings = {
            "TOTAL_STEP_LIMIT": 10_000_000,
            "N_ENVIRONMENTS": case.n_envs,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": 2048,
            "ACTOR_ACTIVATION_FUNCTION": "TANH",
            "CRITIC_ACTIVATION_FUNCTION": "TANH",
        }
    training = algorithm(
        lambda: gym.wrappers.RescaleAction(gym.make(case.env_id), -1, 1),
        enable_evaluation=False,
        EPISODE_STEP_LIMIT=gym.spec(case.env_id).max_episode_steps,
        **settings,
    ).State(0)
    pause_every(case.window, gym.wrappers.RescaleAction)
    while not training.step():
        pass
