defaults:
  - atari
  - _self_

name: spaceinvaders
game: space_invaders
