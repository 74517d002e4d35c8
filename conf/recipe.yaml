# The known tasks on which recipe=rlx does not take RL Zoo's entry. They get the general recipe,
# which adapts to the values below. docs/recipes.md has the format, and docs/learning.md the scores.

ppo:
  # With the general recipe's fewer and larger updates, Hopper often stalls below 2,000.
  Hopper-v5:
    algo: {n_steps: 128, batch_size: 256, n_epochs: 10, learning_rate: lin_1e-3}
  Walker2d-v5:
    algo: {gamma: 0.995}
  # Noise that is drawn anew at each step may never swing the car up. It then learns to stand still.
  MountainCarContinuous-v0:
    total_timesteps: 100_000
    algo: {use_sde: true, n_steps: 128, gamma: 0.999, policy_kwargs: {log_std_init: -1}}

a2c:
  CartPole-v1: {total_timesteps: 200_000}

dqn:
  CartPole-v1: &cartpole
    total_timesteps: 50_000
    algo: {gamma: 0.99, n_steps: 5, learning_rate: lin_1e-3, exploration_final_eps: 0.02}
  MountainCar-v0:
    total_timesteps: 120_000
    algo: {gamma: 0.99, n_steps: 4, exploration_final_eps: 0.01}

qrdqn:
  CartPole-v1: *cartpole
