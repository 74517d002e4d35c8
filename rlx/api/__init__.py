"""The Python API. Each command is a thin caller of one of its functions.

Unlike a command, a function raises exceptions, and leaves the calling process as it found it. Slow
imports are inside the functions, so that reading a run imports neither torch nor Hydra.
"""
