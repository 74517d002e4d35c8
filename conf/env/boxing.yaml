defaults:
  - atari
  - _self_

name: boxing
game: boxing
