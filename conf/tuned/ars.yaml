# From RL Baselines3 Zoo 2.9.2 (MIT licence), under its ids. docs/recipes.md has the format.

default:
  algo: {policy: LinearPolicy, n_delta: 2, delta_std: 0.02}

CartPole-v1:
  total_timesteps: 50_000
  algo: {policy: LinearPolicy, n_delta: 2}

Pendulum-v1, LunarLanderContinuous-v3:
  total_timesteps: 2_000_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    learning_rate: 0.018
    n_delta: 4
    n_top: 1
    delta_std: 0.1
    policy_kwargs: {net_arch: [16]}
    zero_policy: false

LunarLander-v3:
  total_timesteps: 2_000_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    learning_rate: 0.018
    n_delta: 6
    n_top: 1
    delta_std: 0.1
    policy_kwargs: {net_arch: [16]}
    zero_policy: false

Acrobot-v1:
  total_timesteps: 500_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    learning_rate: 0.018
    n_delta: 4
    n_top: 1
    delta_std: 0.1
    policy_kwargs: {net_arch: [16]}
    zero_policy: false

MountainCar-v0:
  total_timesteps: 500_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    learning_rate: 0.018
    n_top: 1
    delta_std: 0.1
    policy_kwargs: {net_arch: [16]}
    zero_policy: false

MountainCarContinuous-v0:
  total_timesteps: 500_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    learning_rate: 0.018
    n_delta: 4
    n_top: 1
    delta_std: 0.2
    policy_kwargs: {net_arch: [16]}
    zero_policy: false

HalfCheetahBulletEnv-v0:
  total_timesteps: 75_000_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    delta_std: 0.03
    n_top: 8
    policy_kwargs: {net_arch: [64, 64]}
    zero_policy: false

AntBulletEnv-v0:
  total_timesteps: 75_000_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    delta_std: 0.03
    n_delta: 32
    n_top: 32
    policy_kwargs: {net_arch: [128, 64]}
    zero_policy: false

Walker2DBulletEnv-v0:
  total_timesteps: 75_000_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    learning_rate: 0.03
    delta_std: 0.025
    n_delta: 40
    n_top: 30
    alive_bonus_offset: -1
    policy_kwargs: {net_arch: [64, 64]}
    zero_policy: false

HopperBulletEnv-v0, Hopper-v4:
  total_timesteps: 7_000_000
  normalize: {obs: true}
  algo:
    policy: LinearPolicy
    learning_rate: 0.01
    delta_std: 0.025
    n_top: 4
    alive_bonus_offset: -1

ReacherBulletEnv-v0:
  total_timesteps: 1_000_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    delta_std: 0.03
    n_top: 8
    policy_kwargs: {net_arch: [64, 64]}
    zero_policy: false

Swimmer-v4:
  total_timesteps: 2_000_000
  algo:
    policy: LinearPolicy
    delta_std: 0.01
    n_delta: 1
    n_top: 1

HalfCheetah-v4: &mujoco
  total_timesteps: 12_500_000
  normalize: {obs: true}
  algo:
    policy: LinearPolicy
    delta_std: 0.03
    n_delta: 32
    n_top: 4

Walker2d-v4:
  total_timesteps: 75_000_000
  normalize: {obs: true}
  algo:
    policy: LinearPolicy
    learning_rate: 0.03
    delta_std: 0.025
    n_delta: 40
    n_top: 30
    alive_bonus_offset: -1

Ant-v4:
  total_timesteps: 75_000_000
  normalize: {obs: true}
  algo:
    policy: LinearPolicy
    learning_rate: 0.015
    delta_std: 0.025
    n_delta: 60
    n_top: 20
    alive_bonus_offset: -1

Humanoid-v4:
  total_timesteps: 250_000_000
  normalize: {obs: true}
  algo:
    policy: LinearPolicy
    delta_std: 0.0075
    n_delta: 256
    n_top: 256
    alive_bonus_offset: -5

BipedalWalker-v3:
  total_timesteps: 100_000_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    delta_std: 0.0075
    n_delta: 64
    n_top: 32
    alive_bonus_offset: -0.1
    policy_kwargs: {net_arch: [16]}

BipedalWalkerHardcore-v3:
  total_timesteps: 500_000_000
  normalize: {obs: true}
  algo:
    policy: MlpPolicy
    delta_std: 0.0075
    n_delta: 64
    n_top: 32
    alive_bonus_offset: -0.1
    policy_kwargs: {net_arch: [16]}

mujoco:
  <<: *mujoco
  tuned_by: RL Zoo 2.9.2, entry HalfCheetah-v4
