# RL Zoo's name for recurrent_ppo.
defaults:
  - override /algorithm@_here_: recurrent_ppo
