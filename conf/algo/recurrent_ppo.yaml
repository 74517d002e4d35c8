defaults:
  - override /algorithm@_here_: recurrent_ppo
