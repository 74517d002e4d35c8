defaults:
  - override /algorithm@_here_: ppo
