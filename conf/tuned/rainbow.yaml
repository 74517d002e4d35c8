# docs/recipes.md has the format. RL Zoo has no entries for Rainbow.

# Each step brings a gradient step and is slow, so save and evaluate after fewer steps.
always:
  checkpoint: {every: 25_000}
  eval: {every: 25_000}

# With this budget, recipe=rlx adds the data-efficient values of rlx/config/general_recipe.py.
atari:
  tuned_by: Rainbow (Hessel et al., 2018)
  total_timesteps: 100_000
  algo: {scale_rewards: false} # the rewards are clipped
