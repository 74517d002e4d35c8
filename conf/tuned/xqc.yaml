# docs/recipes.md has the format. RL Zoo has no entries for XQC.

# Each step brings a gradient step and is slow, so save and evaluate after fewer steps.
always:
  total_timesteps: 100_000
  checkpoint: {every: 25_000}
  eval: {every: 25_000}
