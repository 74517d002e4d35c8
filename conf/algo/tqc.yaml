defaults:
  - override /algorithm@_here_: tqc
