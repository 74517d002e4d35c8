defaults:
  - mujoco
  - _self_

name: humanoid
id: Humanoid-v5
