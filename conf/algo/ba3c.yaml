defaults:
  - override /algorithm@_here_: ba3c
