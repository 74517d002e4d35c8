defaults:
  - override /algorithm@_here_: crossq
