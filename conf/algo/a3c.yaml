defaults:
  - override /algorithm@_here_: a3c
