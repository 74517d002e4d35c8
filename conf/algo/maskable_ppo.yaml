defaults:
  - override /algorithm@_here_: maskable_ppo
