defaults:
  - atari
  - _self_

name: pong
game: pong
