# docs/recipes.md has the format.

# The optimiser and the batch of 32 samples per worker are those of Distributed BA3C (arXiv 1801.02852).
always:
  n_envs: 8
  algo:
    n_steps: 4
    learning_rate: 0.001
    ent_coef: 0.01
    policy_kwargs: {optimizer_class: Adam, optimizer_kwargs: {betas: [0.8, 0.75], eps: 1.0e-08}}

# The paper's values expect Atari's small returns. The value function lags behind larger ones.
default:
  normalize: {reward: true}

CartPole-v1, Acrobot-v1:
  tuned_by: rlx
  normalize: {obs: true, reward: true}
  algo: {n_steps: 16}

atari:
  tuned_by: Distributed BA3C (arXiv 1801.02852)
  total_timesteps: 10_000_000
  algo:
    policy_kwargs: {features_extractor_kwargs: {features_dim: 128}}

doom:
  tuned_by: Distributed BA3C (arXiv 1801.02852)

mujoco:
  tuned_by: RL Zoo 2.9.2, A2C's entry Ant-v4
  normalize: {obs: true, reward: true}
