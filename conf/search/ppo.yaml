# @package _global_
# A search in the form of Hydra's Optuna sweeper: rlx train -m +search=ppo env=cartpole
defaults:
  - override /algo: ppo
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    # The same command later adds trials to the same study.
    storage: sqlite:///tuning.db
    study_name: ${env.name}-${algo.name}
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0
    params:
      algo.learning_rate: tag(log, interval(1e-5, 3e-3))
      algo.ent_coef: tag(log, interval(1e-6, 3e-2))
      algo.gamma: choice(0.98, 0.99, 0.995)
      algo.gae_lambda: interval(0.8, 1.0)
      algo.n_epochs: choice(5, 10, 20)
