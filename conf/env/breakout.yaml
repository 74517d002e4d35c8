defaults:
  - atari
  - _self_

name: breakout
game: breakout
