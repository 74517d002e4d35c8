# From RL Baselines3 Zoo 2.9.2 (MIT licence), under its ids. docs/recipes.md has the format.

CartPole-v1:
  total_timesteps: 100_000
  n_envs: 2
  algo:
    n_steps: 512
    batch_size: 512
    cg_damping: 0.001
    gae_lambda: 0.98
    n_critic_updates: 20

Pendulum-v1:
  total_timesteps: 100_000
  n_envs: 2
  algo:
    n_steps: 1024
    gamma: 0.9
    n_critic_updates: 15
    use_sde: true
    sde_sample_freq: 4

LunarLander-v3:
  total_timesteps: 200_000
  n_envs: 2
  algo:
    n_steps: 512
    cg_damping: 0.01
    gae_lambda: 0.98
    n_critic_updates: 15

LunarLanderContinuous-v3, MountainCar-v0:
  total_timesteps: 100_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo: {n_steps: 1024, n_critic_updates: 20}

Acrobot-v1:
  total_timesteps: 100_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo: {n_steps: 1024}

MountainCarContinuous-v0:
  total_timesteps: 50_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo: {use_sde: true, sde_sample_freq: 4}

HalfCheetahBulletEnv-v0, AntBulletEnv-v0, Walker2DBulletEnv-v0, Humanoid-v4:
  total_timesteps: 2_000_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo: {n_steps: 1024, cg_max_steps: 25, n_critic_updates: 20}

HopperBulletEnv-v0, Ant-v4, Hopper-v4, Walker2d-v4, BipedalWalker-v3: &mujoco
  total_timesteps: 1_000_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo: {n_steps: 1024, cg_max_steps: 25, n_critic_updates: 20}

ReacherBulletEnv-v0:
  total_timesteps: 300_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 1024
    cg_max_steps: 25
    n_critic_updates: 20
    policy_kwargs:
      log_std_init: -1
      ortho_init: false
      activation_fn: ReLU
      net_arch: {pi: [256, 256], vf: [256, 256]}

HalfCheetah-v4:
  total_timesteps: 1_000_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 1024
    cg_max_steps: 25
    n_critic_updates: 20
    target_kl: 0.04

Swimmer-v4:
  total_timesteps: 1_000_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 1024
    gamma: 0.9999
    cg_max_steps: 25
    n_critic_updates: 20

BipedalWalkerHardcore-v3:
  total_timesteps: 10_000_000
  n_envs: 2
  normalize: {obs: true, reward: true}
  algo: {n_steps: 1024, cg_max_steps: 25, n_critic_updates: 20}

HumanoidBulletEnv-v0:
  total_timesteps: 10_000_000
  n_envs: 8
  normalize: {obs: true, reward: true}
  algo: {batch_size: 64, learning_rate: 0.00025}

InvertedDoublePendulumBulletEnv-v0, InvertedPendulumSwingupBulletEnv-v0:
  total_timesteps: 2_000_000
  n_envs: 8
  normalize: {obs: true, reward: true}
  algo: {batch_size: 64, learning_rate: 0.00025}

mujoco:
  <<: *mujoco
  tuned_by: RL Zoo 2.9.2, entry Ant-v4
