# Later entries win, and the command line wins over all of them. `schema`, `family` and `algorithm`
# are the defaults in rlx/config. The last two are chosen by the env and algo files, so a file of
# your own that inherits from one of those gets the tuned values too, and can still change them.
defaults:
  - schema
  - family@env: gym
  - algorithm@algo: unknown
  - optional tuned/values: ${algorithm@algo}/${family@env}/${env} # from tuned/ALGO.yaml
  - optional tuned/env: ${algorithm@algo}/${env} # from a --config-dir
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
