defaults:
  - override /algorithm@_here_: qrdqn
