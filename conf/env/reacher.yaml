defaults:
  - mujoco
  - _self_

name: reacher
id: Reacher-v5
