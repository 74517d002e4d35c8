# The spaces that `rlx tune` searches by default, in Hydra's sweep syntax. A list is a choice of
# values. Other keys get the recipe's values. Network sizes are left out, so that all trials cost
# about the same.

ppo, maskable_ppo, recurrent_ppo:
  algo.learning_rate: &rate tag(log,interval(3e-5,5e-3))
  algo.gamma: &gamma [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
  algo.gae_lambda: &lambda interval(0.8,1.0)
  algo.n_steps: [32, 64, 128, 256, 512, 1024, 2048]
  algo.batch_size: [32, 64, 128, 256]
  algo.n_epochs: [4, 10, 20]
  algo.clip_range: [0.1, 0.2, 0.3]
  algo.ent_coef: &entropy tag(log,interval(1e-5,5e-2))
  normalize.reward: [false, true]

a2c, a3c, ba3c:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.gae_lambda: *lambda
  algo.n_steps: [5, 8, 16, 32, 64]
  algo.ent_coef: *entropy
  algo.vf_coef: interval(0.1,1.0)
  algo.normalize_advantage: [false, true]
  normalize.reward: [false, true]

trpo:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.gae_lambda: *lambda
  algo.n_steps: [128, 256, 512, 1024, 2048]
  algo.target_kl: tag(log,interval(2e-3,0.1))
  algo.n_critic_updates: [5, 10, 20]
  normalize.reward: [false, true]

dqn, qrdqn:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: [32, 64, 128]
  algo.train_freq: [4, 8, 16]
  algo.gradient_steps: [1, 2, 4]
  algo.target_update_interval: tag(log,int(interval(10,10000)))
  algo.exploration_fraction: interval(0.02,0.5)
  algo.exploration_final_eps: interval(0.0,0.2)

rainbow:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: [32, 64, 128]
  algo.n_steps: [1, 3, 5, 10, 20]
  algo.target_update_interval: tag(log,int(interval(10,10000)))
  algo.policy_kwargs.noise_std: interval(0.1,1.0)

sac, tqc:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: &batch [64, 128, 256, 512]
  algo.tau: &tau tag(log,interval(2e-3,5e-2))
  algo.ent_coef: &temperature [auto, auto_0.1, auto_0.01]

crossq:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: *batch
  algo.ent_coef: *temperature
  algo.policy_delay: [1, 2, 3]

xqc:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: [64, 128, 256]
  algo.tau: *tau
  algo.n_steps: [1, 3, 5]
  algo.policy_delay: [1, 2, 3]

td3, ddpg:
  algo.learning_rate: *rate
  algo.gamma: *gamma
  algo.batch_size: *batch
  algo.tau: *tau
  algo.action_noise: [normal, ornstein-uhlenbeck]
  algo.action_noise_std: interval(0.05,0.6)

ars:
  algo.learning_rate: tag(log,interval(2e-3,0.2))
  algo.delta_std: tag(log,interval(1e-2,0.3))
  algo.n_delta: [4, 8, 16, 32]
  algo.n_top: [1, 2, 4]
  algo.zero_policy: [true, false]
