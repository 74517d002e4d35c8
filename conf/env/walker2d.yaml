defaults:
  - mujoco
  - _self_

name: walker2d
id: Walker2d-v5
