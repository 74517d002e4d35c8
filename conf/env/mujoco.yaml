# Any MuJoCo task, with the values tuned for the family: env=mujoco env.id=Swimmer-v5
defaults:
  - override /family@_here_: mujoco
