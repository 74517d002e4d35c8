defaults:
  - mujoco
  - _self_

name: ant
id: Ant-v5
