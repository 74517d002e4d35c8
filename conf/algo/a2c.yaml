defaults:
  - override /algorithm@_here_: a2c
