"""Simulators that are batched already: one object of the user's that steps many copies at once.

| File | Job |
|---|---|
| simulator.py | Steps a Gymnasium `VectorEnv` or an SB3 `VecEnv`, in NumPy and in any reset mode. |
| arrays.py | Converts its arrays, and reads its `info`. |
| vector_env.py | Adds what training needs: adapted spaces, private generators, state, a trial. |
| tracker.py | Resumes it. |

Under Gymnasium's `NEXT_STEP` mode, a copy spends the step after its episode on a reset. That is a
"reset step". It is no transition, and `rlx.algorithms.reset_steps` keeps it out of learning.
"""
