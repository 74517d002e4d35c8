# From RL Baselines3 Zoo 2.9.2 (MIT licence), under its ids. docs/recipes.md has the format.

# Each step brings a gradient step and is slow, so save and evaluate after fewer steps.
always:
  checkpoint: {every: 25_000}
  eval: {every: 25_000}

default:
  algo: {action_noise: normal}

MountainCarContinuous-v0:
  total_timesteps: 300_000
  algo: {action_noise: ornstein-uhlenbeck, action_noise_std: 0.5}

Pendulum-v1:
  total_timesteps: 20_000
  algo:
    gamma: 0.98
    buffer_size: 200_000
    learning_starts: 10_000
    action_noise: normal

LunarLanderContinuous-v3:
  total_timesteps: 300_000
  algo:
    gamma: 0.98
    buffer_size: 200_000
    learning_starts: 10_000
    action_noise: normal

BipedalWalker-v3:
  total_timesteps: 1_000_000
  algo:
    gamma: 0.98
    buffer_size: 200_000
    learning_starts: 10_000
    action_noise: normal

BipedalWalkerHardcore-v3:
  total_timesteps: 10_000_000
  algo: {learning_starts: 10_000, action_noise: normal, learning_rate: lin_7e-4}

? HalfCheetahBulletEnv-v0, AntBulletEnv-v0, HopperBulletEnv-v0, Walker2DBulletEnv-v0,
  InvertedDoublePendulumBulletEnv-v0
:
  total_timesteps: 1_000_000
  algo:
    gamma: 0.98
    buffer_size: 200_000
    learning_starts: 10_000
    action_noise: normal
    learning_rate: 0.0007

HumanoidBulletEnv-v0:
  total_timesteps: 2_000_000
  algo:
    gamma: 0.98
    buffer_size: 200_000
    learning_starts: 10_000
    action_noise: normal

ReacherBulletEnv-v0, InvertedPendulumSwingupBulletEnv-v0:
  total_timesteps: 300_000
  algo:
    gamma: 0.98
    buffer_size: 200_000
    learning_starts: 10_000
    action_noise: normal
    learning_rate: 0.0007

HalfCheetah-v4, Ant-v4, Hopper-v4, Walker2d-v4: &mujoco
  total_timesteps: 1_000_000
  algo: {learning_starts: 10_000, action_noise: normal}

Humanoid-v4:
  total_timesteps: 2_000_000
  algo: {learning_starts: 10_000, action_noise: normal}

Swimmer-v4:
  total_timesteps: 1_000_000
  algo: {learning_starts: 10_000, action_noise: normal, gamma: 0.9999}

mujoco:
  <<: *mujoco
  tuned_by: RL Zoo 2.9.2, entry Hopper-v4
