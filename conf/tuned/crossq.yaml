# From RL Baselines3 Zoo 2.9.2 (MIT licence), under its ids. docs/recipes.md has the format.

# Each step brings a gradient step and is slow, so save and evaluate after fewer steps.
always:
  checkpoint: {every: 25_000}
  eval: {every: 25_000}

MountainCarContinuous-v0:
  total_timesteps: 50_000
  algo:
    learning_rate: 0.0007
    buffer_size: 50_000
    train_freq: 32
    gradient_steps: 32
    gamma: 0.9999
    use_sde: true
    policy_delay: 2
    policy_kwargs: {use_expln: true, log_std_init: -1, net_arch: [64, 64]}

Pendulum-v1:
  total_timesteps: 20_000
  algo: {policy_delay: 2, policy_kwargs: {net_arch: [256, 256]}}

LunarLanderContinuous-v3:
  total_timesteps: 200_000
  algo: {learning_starts: 10_000}

BipedalWalker-v3:
  total_timesteps: 200_000
  algo:
    buffer_size: 300_000
    gamma: 0.98
    learning_starts: 10_000
    policy_kwargs: {net_arch: {pi: [256, 256], qf: [1024, 1024]}}

HalfCheetah-v4, Ant-v4, Hopper-v4, Walker2d-v4, Humanoid-v4, HumanoidStandup-v4: &mujoco
  total_timesteps: 5_000_000
  algo: {learning_starts: 5000, policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}}

Swimmer-v4:
  total_timesteps: 5_000_000
  algo:
    learning_starts: 5000
    policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}
    gamma: 0.999

HalfCheetahBulletEnv-v0, AntBulletEnv-v0:
  total_timesteps: 1_000_000
  algo:
    learning_rate: 0.00073
    buffer_size: 300_000
    gamma: 0.98
    train_freq: 8
    gradient_steps: 8
    learning_starts: 10_000
    use_sde: true
    policy_kwargs: {use_expln: true, log_std_init: -3}

HopperBulletEnv-v0, Walker2DBulletEnv-v0:
  total_timesteps: 1_000_000
  algo:
    learning_rate: lin_7.3e-4
    buffer_size: 300_000
    gamma: 0.98
    train_freq: 8
    gradient_steps: 8
    learning_starts: 10_000
    use_sde: true
    policy_kwargs: {use_expln: true, log_std_init: -3}

mujoco:
  <<: *mujoco
  tuned_by: RL Zoo 2.9.2, entry Ant-v4
