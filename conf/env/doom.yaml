# Needs the [doom] extra. Other scenarios: env=doom env.scenario=NAME
defaults:
  - override /family@_here_: doom

name: doom-${.scenario}
reward_scale: 0.01
