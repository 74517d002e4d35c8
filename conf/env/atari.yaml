# @package _global_
# Any ROM: env=atari env.game=NAME
defaults:
  - override /family@env: atari

eval:
  episodes: 5
  deterministic: false
