# From RL Baselines3 Zoo 2.9.2 (MIT licence), under its ids. docs/recipes.md has the format.

atari:
  total_timesteps: 10_000_000
  n_envs: 16
  algo:
    ent_coef: 0.01
    vf_coef: 0.25
    policy_kwargs: {optimizer_class: RMSpropTFLike, optimizer_kwargs: {eps: 1.0e-05}}

CartPole-v1:
  total_timesteps: 500_000
  n_envs: 8

LunarLander-v3:
  total_timesteps: 200_000
  n_envs: 8
  algo: {gamma: 0.995, learning_rate: lin_0.00083, ent_coef: 1.0e-05}

MountainCar-v0:
  total_timesteps: 1_000_000
  n_envs: 16
  normalize: {obs: true, reward: true}

Acrobot-v1:
  total_timesteps: 500_000
  n_envs: 16
  normalize: {obs: true, reward: true}

Pendulum-v1:
  total_timesteps: 1_000_000
  n_envs: 8
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 8
    gae_lambda: 0.9
    vf_coef: 0.4
    gamma: 0.9
    learning_rate: lin_7e-4
    use_sde: true
    policy_kwargs: {log_std_init: -2, ortho_init: false}

LunarLanderContinuous-v3:
  total_timesteps: 5_000_000
  n_envs: 4
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 8
    gae_lambda: 0.9
    vf_coef: 0.4
    learning_rate: lin_7e-4
    use_sde: true
    policy_kwargs: {log_std_init: -2, ortho_init: false}

MountainCarContinuous-v0:
  total_timesteps: 100_000
  n_envs: 4
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 100
    use_sde: true
    sde_sample_freq: 16
    policy_kwargs: {log_std_init: 0.0, ortho_init: false}

BipedalWalker-v3:
  total_timesteps: 5_000_000
  n_envs: 16
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 8
    gae_lambda: 0.9
    vf_coef: 0.4
    learning_rate: lin_0.00096
    use_sde: true
    policy_kwargs: {log_std_init: -2, ortho_init: false}

BipedalWalkerHardcore-v3:
  total_timesteps: 200_000_000
  n_envs: 32
  normalize: {obs: true, reward: true}
  algo:
    ent_coef: 0.001
    n_steps: 8
    gae_lambda: 0.9
    vf_coef: 0.4
    learning_rate: lin_0.0008
    use_sde: true
    policy_kwargs: {log_std_init: -2, ortho_init: false}

HalfCheetahBulletEnv-v0, Walker2DBulletEnv-v0, AntBulletEnv-v0, HopperBulletEnv-v0:
  total_timesteps: 2_000_000
  n_envs: 4
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 8
    gae_lambda: 0.9
    vf_coef: 0.4
    learning_rate: lin_0.00096
    use_sde: true
    policy_kwargs: {log_std_init: -2, ortho_init: false}

ReacherBulletEnv-v0:
  total_timesteps: 2_000_000
  n_envs: 4
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 8
    gae_lambda: 0.9
    vf_coef: 0.4
    learning_rate: lin_0.0008
    use_sde: true
    policy_kwargs: {log_std_init: -2, ortho_init: false}

HalfCheetah-v4, Ant-v4, Hopper-v4, Walker2d-v4: &mujoco
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}

Humanoid-v4:
  total_timesteps: 2_000_000
  normalize: {obs: true, reward: true}

Swimmer-v4:
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}
  algo: {gamma: 0.9999}

mujoco:
  <<: *mujoco
  tuned_by: RL Zoo 2.9.2, entry Ant-v4
