defaults:
  - override /algorithm@_here_: trpo
