defaults:
  - mujoco
  - _self_

name: hopper
id: Hopper-v5
