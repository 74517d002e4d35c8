defaults:
  - override /algorithm@_here_: sac
