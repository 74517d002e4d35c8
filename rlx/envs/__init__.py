"""Environments: building them, stepping them together, and bringing them back at a resume.

A training step goes through three layers:

1. `vec_env.TrainingVecEnv` shows the environments to SB3. No other module here imports SB3.
2. `tracker.EpisodeTracker` scores the episodes, and keeps the journal from which a resume replays.
3. A `vector.base.VectorEnv` steps the copies. Each module in `families` builds one, and `EnvPool`
   is one that runs any other in supervised workers.
"""
