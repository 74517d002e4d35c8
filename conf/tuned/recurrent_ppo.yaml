# From RL Baselines3 Zoo 2.9.2 (MIT licence), under its ids. docs/recipes.md has the format.

atari:
  total_timesteps: 10_000_000
  n_envs: 8
  env: {terminal_on_life_loss: false}
  algo:
    n_epochs: 4
    batch_size: 256
    learning_rate: lin_2.5e-4
    clip_range: lin_0.1
    ent_coef: 0.01
    policy_kwargs: {enable_critic_lstm: false, lstm_hidden_size: 128}

PendulumNoVel-v1:
  total_timesteps: 100_000
  n_envs: 4
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 1024
    gamma: 0.9
    learning_rate: 0.001
    use_sde: true
    sde_sample_freq: 4
    policy_kwargs:
      ortho_init: false
      activation_fn: ReLU
      lstm_hidden_size: 64
      enable_critic_lstm: true
      net_arch: {pi: [64], vf: [64]}

CartPoleNoVel-v1: &cartpole
  total_timesteps: 100_000
  n_envs: 8
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 32
    batch_size: 256
    gae_lambda: 0.8
    gamma: 0.98
    n_epochs: 20
    learning_rate: lin_0.001
    clip_range: lin_0.2
    policy_kwargs:
      ortho_init: false
      activation_fn: ReLU
      lstm_hidden_size: 64
      enable_critic_lstm: true
      net_arch: {pi: [64], vf: [64]}

MountainCarNoVel-v0:
  total_timesteps: 1_000_000
  n_envs: 16
  normalize: {obs: true, reward: true}
  algo: {n_steps: 16, gae_lambda: 0.98, n_epochs: 4}

MountainCarContinuousNoVel-v0:
  total_timesteps: 300_000
  n_envs: 8
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 256
    n_steps: 1024
    gamma: 0.9999
    learning_rate: 7.77e-05
    ent_coef: 0.00429
    clip_range: 0.1
    gae_lambda: 0.9
    max_grad_norm: 5
    vf_coef: 0.19
    use_sde: true
    sde_sample_freq: 8
    policy_kwargs:
      log_std_init: 0.0
      ortho_init: false
      lstm_hidden_size: 32
      enable_critic_lstm: true
      net_arch: {pi: [64], vf: [64]}

Acrobot-v1:
  total_timesteps: 1_000_000
  n_envs: 16
  normalize: {obs: true, reward: true}
  algo: {n_steps: 256, gae_lambda: 0.94, n_epochs: 4}

BipedalWalker-v3:
  total_timesteps: 5_000_000
  n_envs: 32
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 256
    batch_size: 256
    gamma: 0.999
    clip_range: 0.18
    policy_kwargs:
      ortho_init: false
      activation_fn: ReLU
      lstm_hidden_size: 64
      enable_critic_lstm: true
      net_arch: {pi: [64], vf: [64]}

BipedalWalkerHardcore-v3:
  total_timesteps: 100_000_000
  n_envs: 32
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 256
    batch_size: 256
    gamma: 0.999
    ent_coef: 0.001
    learning_rate: lin_3e-4
    clip_range: lin_0.2
    policy_kwargs:
      ortho_init: false
      activation_fn: ReLU
      lstm_hidden_size: 64
      enable_critic_lstm: true
      net_arch: {pi: [64], vf: [64]}

LunarLanderNoVel-v2, LunarLanderContinuousNoVel-v2:
  total_timesteps: 5_000_000
  n_envs: 32
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 512
    gae_lambda: 0.98
    gamma: 0.999
    n_epochs: 4
    ent_coef: 0.01
    policy_kwargs:
      ortho_init: false
      activation_fn: ReLU
      lstm_hidden_size: 64
      enable_critic_lstm: true
      net_arch: {pi: [64], vf: [64]}

HalfCheetahBulletEnv-v0, AntBulletEnv-v0:
  total_timesteps: 2_000_000
  n_envs: 16
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 256
    gae_lambda: 0.9
    policy_kwargs:
      ortho_init: false
      activation_fn: ReLU
      net_arch: {pi: [], vf: []}
      enable_critic_lstm: true
      lstm_hidden_size: 128

Walker2DBulletEnv-v0, HopperBulletEnv-v0, ReacherBulletEnv-v0:
  total_timesteps: 2_000_000
  n_envs: 16
  normalize: {obs: true, reward: true}
  algo:
    n_steps: 256
    gae_lambda: 0.9
    policy_kwargs:
      ortho_init: false
      activation_fn: ReLU
      net_arch: {pi: [], vf: []}
      enable_critic_lstm: true
      lstm_hidden_size: 128
    clip_range: lin_0.4

HumanoidBulletEnv-v0:
  total_timesteps: 10_000_000
  n_envs: 8
  normalize: {obs: true, reward: true}
  algo: {n_steps: 2048, batch_size: 64, learning_rate: 0.00025}

InvertedDoublePendulumBulletEnv-v0, InvertedPendulumSwingupBulletEnv-v0:
  total_timesteps: 2_000_000
  n_envs: 8
  normalize: {obs: true, reward: true}
  algo: {n_steps: 2048, batch_size: 64, learning_rate: 0.00025}

CarRacing-v3:
  total_timesteps: 4_000_000
  n_envs: 8
  normalize: {reward: true}
  env:
    wrappers: [{ResizeObservation: {shape: [64, 64]}}, {GrayscaleObservation: {keep_dim: true}}]
    frame_stack: 2
  algo:
    n_steps: 512
    sde_sample_freq: 4
    learning_rate: lin_1e-4
    use_sde: true
    policy_kwargs:
      log_std_init: -2
      ortho_init: false
      enable_critic_lstm: false
      activation_fn: GELU
      lstm_hidden_size: 128

Ant-v4: &mujoco
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}

Swimmer-v4:
  total_timesteps: 1_000_000
  n_envs: 4
  normalize: {obs: true, reward: true}
  algo:
    gamma: 0.9999
    n_steps: 1024
    batch_size: 256
    learning_rate: 0.0006
    gae_lambda: 0.98

HalfCheetah-v4:
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 64
    n_steps: 512
    gamma: 0.98
    learning_rate: 2.0633e-05
    ent_coef: 0.000401762
    clip_range: 0.1
    n_epochs: 20
    gae_lambda: 0.92
    max_grad_norm: 0.8
    vf_coef: 0.58096
    policy_kwargs:
      log_std_init: -2
      ortho_init: false
      activation_fn: ReLU
      net_arch: {pi: [256, 256], vf: [256, 256]}

Hopper-v4:
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 32
    n_steps: 512
    gamma: 0.999
    learning_rate: 9.80828e-05
    ent_coef: 0.00229519
    n_epochs: 5
    gae_lambda: 0.99
    max_grad_norm: 0.7
    vf_coef: 0.835671
    policy_kwargs:
      log_std_init: -2
      ortho_init: false
      activation_fn: ReLU
      net_arch: {pi: [256, 256], vf: [256, 256]}

HumanoidStandup-v2:
  total_timesteps: 10_000_000
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 32
    n_steps: 512
    learning_rate: 2.55673e-05
    ent_coef: 3.62109e-06
    clip_range: 0.3
    n_epochs: 20
    gae_lambda: 0.9
    max_grad_norm: 0.7
    vf_coef: 0.430793
    policy_kwargs:
      log_std_init: -2
      ortho_init: false
      activation_fn: ReLU
      net_arch: {pi: [256, 256], vf: [256, 256]}

Humanoid-v4:
  total_timesteps: 10_000_000
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 256
    n_steps: 512
    gamma: 0.95
    learning_rate: 3.56987e-05
    ent_coef: 0.00238306
    clip_range: 0.3
    n_epochs: 5
    gae_lambda: 0.9
    max_grad_norm: 2
    vf_coef: 0.431892
    policy_kwargs:
      log_std_init: -2
      ortho_init: false
      activation_fn: ReLU
      net_arch: {pi: [256, 256], vf: [256, 256]}

InvertedDoublePendulum-v2:
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 512
    gamma: 0.98
    learning_rate: 0.000155454
    ent_coef: 1.05057e-06
    clip_range: 0.4
    gae_lambda: 0.8
    vf_coef: 0.695929

InvertedPendulum-v2:
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 64
    n_steps: 32
    gamma: 0.999
    learning_rate: 0.000222425
    ent_coef: 1.37976e-07
    clip_range: 0.4
    n_epochs: 5
    gae_lambda: 0.9
    max_grad_norm: 0.3
    vf_coef: 0.19816

Reacher-v2:
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 32
    n_steps: 512
    gamma: 0.9
    learning_rate: 0.000104019
    ent_coef: 7.52585e-08
    clip_range: 0.3
    n_epochs: 5
    gae_lambda: 1.0
    max_grad_norm: 0.9
    vf_coef: 0.950368

Walker2d-v4:
  total_timesteps: 1_000_000
  normalize: {obs: true, reward: true}
  algo:
    batch_size: 32
    n_steps: 512
    learning_rate: 5.05041e-05
    ent_coef: 0.000585045
    clip_range: 0.1
    n_epochs: 20
    max_grad_norm: 1
    vf_coef: 0.871923

mujoco:
  <<: *mujoco
  tuned_by: RL Zoo 2.9.2, entry Ant-v4

cartpole:
  <<: *cartpole
  tuned_by: RL Zoo 2.9.2, entry CartPoleNoVel-v1
