defaults:
  - atari
  - _self_

name: pacman
game: ms_pacman
