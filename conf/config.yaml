# The primary config. Later entries win, and the command line wins over all of them.
#
# `schema`, `family` and `algorithm` hold the defaults, and are generated from rlx/config. The
# choices of `env` and `algo` select the last two, so a file of yours that inherits from one of
# those choices gets its defaults too. Tuned values (tuned/ALGO.yaml) then replace the defaults,
# but nothing that a file sets.
defaults:
  - schema
  - family@env: gym
  - algorithm@algo: unknown
  - env: cartpole
  - algo: ppo
  - hardware: auto
  - logger: tensorboard
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  job:
    name: train
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${rlx_tag:}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${rlx_tag:}
    subdir: ${hydra.job.num}
