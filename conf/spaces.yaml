# The spaces that `rlx tune` searches by default. A list of numbers is a ladder: a search takes the
# recipe's value and its four neighbours, and keeps a schedule such as lin_. If the recipe's
# value is beyond the ends of the ladder, the key is not searched. Other lists are taken whole.
# Network sizes are left out, so that all trials cost about the same.

ppo, maskable_ppo, recurrent_ppo:
  algo.learning_rate: &rate [5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02]
  algo.gamma: &gamma [0.5, 0.8, 0.9, 0.97, 0.99, 0.997, 0.999, 0.9999]
  algo.gae_lambda: &lambda [0.5, 0.8, 0.9, 0.95, 0.98, 1.0]
  algo.n_steps: &rollout [8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
  algo.batch_size: [32, 64, 128, 256, 512, 1024, 2048, 4096]
  algo.n_epochs: [2, 4, 7, 10, 20]
  algo.clip_range: [0.1, 0.2, 0.3, 0.4]
  algo.ent_coef: &entropy [0.0, 0.001, 0.003, 0.01, 0.03, 0.1]

a2c, a3c, ba3c:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.gae_lambda: *lambda
  algo.n_steps: [2, 4, 8, 16, 32, 64, 128]
  algo.ent_coef: *entropy
  algo.vf_coef: [0.1, 0.25, 0.5, 1.0]
  algo.normalize_advantage: [false, true]

trpo:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.gae_lambda: *lambda
  algo.n_steps: *rollout
  algo.target_kl: [0.002, 0.005, 0.01, 0.02, 0.05, 0.1]
  algo.n_critic_updates: [5, 10, 20]

dqn, qrdqn:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: &batch [32, 64, 128, 256]
  # Without 1, since a run that has no n-step returns may have a buffer that cannot give any.
  algo.n_steps: &returns [2, 3, 5, 10, 20]
  algo.target_update_interval: &target [1, 3, 10, 30, 100, 300, 1000, 3000, 10000]
  algo.exploration_fraction: [0.005, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5]
  algo.exploration_final_eps: [0.0, 0.01, 0.02, 0.05, 0.1, 0.2]

rainbow:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: *batch
  algo.n_steps: [1, 2, 3, 5, 10, 20]
  algo.target_update_interval: *target

sac, tqc:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: &large_batch [64, 128, 256, 512]
  algo.tau: &tau [0.002, 0.005, 0.01, 0.02, 0.05, 0.1]
  algo.ent_coef: &temperature [0.001, 0.005, 0.02, 0.1, 0.3, 1.0]

crossq:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: *large_batch
  algo.ent_coef: *temperature
  algo.policy_delay: [1, 2, 3]

xqc:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: [64, 128, 256]
  algo.tau: *tau
  algo.n_steps: *returns
  algo.policy_delay: [1, 2, 3]

td3, ddpg:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: *large_batch
  algo.tau: *tau
  algo.action_noise: [normal, ornstein-uhlenbeck]
  algo.action_noise_std: [0.05, 0.1, 0.2, 0.3, 0.5]

ars:
  algo.learning_rate: [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2]
  algo.delta_std: [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5]
  algo.n_delta: [2, 4, 8, 16, 32, 64]
  algo.n_top: [1, 2, 4, 8, 16, 32]
  algo.n_eval_episodes: [1, 2, 4]
  algo.zero_policy: [true, false]
