defaults:
  - override /algorithm@_here_: dqn
