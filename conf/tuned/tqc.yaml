# From RL Baselines3 Zoo 2.9.2 (MIT licence), under its ids. docs/recipes.md has the format.

# Each step brings a gradient step and is slow, so save and evaluate after fewer steps.
always:
  checkpoint: {every: 25_000}
  eval: {every: 25_000}

MountainCarContinuous-v0:
  total_timesteps: 50_000
  algo:
    buffer_size: 50_000
    batch_size: 512
    ent_coef: 0.1
    train_freq: 32
    gradient_steps: 32
    gamma: 0.9999
    tau: 0.01
    learning_starts: 0
    use_sde: true
    policy_kwargs: {log_std_init: -3.67, net_arch: [64, 64], use_expln: true}

Pendulum-v1:
  total_timesteps: 20_000
  algo: {learning_rate: 0.001}

LunarLanderContinuous-v3:
  total_timesteps: 500_000
  algo:
    learning_rate: lin_7.3e-4
    tau: 0.01
    learning_starts: 10_000
    policy_kwargs: {net_arch: [400, 300]}

BipedalWalker-v3:
  total_timesteps: 500_000
  algo:
    learning_rate: 0.00073
    buffer_size: 300_000
    gamma: 0.98
    tau: 0.02
    train_freq: 64
    gradient_steps: 64
    learning_starts: 10_000
    use_sde: true
    policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}

BipedalWalkerHardcore-v3:
  total_timesteps: 2_000_000
  algo:
    learning_rate: lin_7.3e-4
    tau: 0.01
    learning_starts: 10_000
    policy_kwargs: {net_arch: [400, 300]}

HalfCheetahBulletEnv-v0, AntBulletEnv-v0:
  total_timesteps: 1_000_000
  algo:
    learning_rate: 0.00073
    buffer_size: 300_000
    gamma: 0.98
    tau: 0.02
    train_freq: 8
    gradient_steps: 8
    learning_starts: 10_000
    use_sde: true
    policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}

HopperBulletEnv-v0:
  total_timesteps: 1_000_000
  algo:
    learning_rate: lin_7.3e-4
    buffer_size: 300_000
    gamma: 0.98
    tau: 0.02
    train_freq: 8
    gradient_steps: 8
    learning_starts: 10_000
    use_sde: true
    policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}
    top_quantiles_to_drop_per_net: 5

Walker2DBulletEnv-v0:
  total_timesteps: 1_000_000
  algo:
    learning_rate: lin_7.3e-4
    buffer_size: 300_000
    gamma: 0.98
    tau: 0.02
    train_freq: 8
    gradient_steps: 8
    learning_starts: 10_000
    use_sde: true
    policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}

ReacherBulletEnv-v0, InvertedPendulumSwingupBulletEnv-v0:
  total_timesteps: 300_000
  algo:
    learning_rate: 0.00073
    buffer_size: 300_000
    gamma: 0.98
    tau: 0.02
    train_freq: 8
    gradient_steps: 8
    learning_starts: 10_000
    use_sde: true
    policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}

HumanoidBulletEnv-v0:
  total_timesteps: 10_000_000
  algo:
    learning_rate: lin_7.3e-4
    buffer_size: 300_000
    gamma: 0.98
    tau: 0.02
    train_freq: 8
    gradient_steps: 8
    learning_starts: 10_000
    top_quantiles_to_drop_per_net: 5
    use_sde: true
    policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}

InvertedDoublePendulumBulletEnv-v0:
  total_timesteps: 500_000
  algo:
    learning_rate: 0.00073
    buffer_size: 300_000
    gamma: 0.98
    tau: 0.02
    train_freq: 8
    gradient_steps: 8
    learning_starts: 10_000
    use_sde: true
    policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}

HalfCheetah-v4, Ant-v4, Walker2d-v4: &mujoco
  total_timesteps: 1_000_000
  algo: {learning_starts: 10_000}

Hopper-v4:
  total_timesteps: 1_000_000
  algo: {learning_starts: 10_000, top_quantiles_to_drop_per_net: 5}

Humanoid-v4:
  total_timesteps: 2_000_000
  algo: {learning_starts: 10_000}

Swimmer-v4:
  total_timesteps: 1_000_000
  algo: {learning_starts: 10_000, gamma: 0.999}

FetchReach-v1, PandaReach-v1:
  total_timesteps: 20_000
  normalize: {obs: true, reward: true}
  algo:
    gamma: 0.95
    learning_rate: 0.001
    learning_starts: 1000
    replay_buffer_class: HerReplayBuffer
    replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}
    policy_kwargs: {net_arch: [64, 64], n_critics: 1}

FetchPush-v1, FetchPickAndPlace-v1, PandaPush-v1, PandaPickAndPlace-v1, PandaStack-v1:
  total_timesteps: 1_000_000
  algo:
    batch_size: 2048
    gamma: 0.95
    learning_rate: 0.001
    tau: 0.05
    replay_buffer_class: HerReplayBuffer
    replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}
    policy_kwargs: {net_arch: [512, 512, 512], n_critics: 2}

FetchSlide-v1, PandaSlide-v1:
  total_timesteps: 3_000_000
  algo:
    batch_size: 2048
    gamma: 0.95
    learning_rate: 0.001
    tau: 0.05
    replay_buffer_class: HerReplayBuffer
    replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}
    policy_kwargs: {net_arch: [512, 512, 512], n_critics: 2}

parking-v0:
  total_timesteps: 100_000
  algo:
    batch_size: 512
    gamma: 0.98
    learning_rate: 0.0015
    replay_buffer_class: HerReplayBuffer
    replay_buffer_kwargs: {goal_selection_strategy: episode, n_sampled_goal: 4}
    policy_kwargs: {net_arch: [512, 512, 512], n_critics: 2}
    learning_starts: 500

mujoco:
  <<: *mujoco
  tuned_by: RL Zoo 2.9.2, entry Ant-v4
