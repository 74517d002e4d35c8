defaults:
  - override /algorithm@_here_: td3
