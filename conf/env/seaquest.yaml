defaults:
  - atari
  - _self_

name: seaquest
game: seaquest
