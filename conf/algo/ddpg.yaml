defaults:
  - override /algorithm@_here_: ddpg
