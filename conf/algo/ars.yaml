defaults:
  - override /algorithm@_here_: ars
