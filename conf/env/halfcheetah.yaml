defaults:
  - mujoco
  - _self_

name: halfcheetah
id: HalfCheetah-v5
