# The known tasks on which recipe=rlx does not take RL Zoo's entry. They get the general recipe,
# which adapts to the values below. docs/recipes.md has the format, and docs/learning.md the scores.

ppo:
  mujoco: {}
  MountainCarContinuous-v0: {total_timesteps: 100_000}

a2c:
  CartPole-v1: {total_timesteps: 200_000}

qrdqn:
  CartPole-v1: {total_timesteps: 50_000}

dqn:
  CartPole-v1: {total_timesteps: 50_000}
  MountainCar-v0: {total_timesteps: 120_000}
