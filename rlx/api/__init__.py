"""The Python API. A command and its function share all but the reading of their arguments.

    training.py    train, resume and forks
    sweeping.py    sweep, tune and resume_sweep
    checking.py    check
    evaluation.py  evaluate and record
    analysis.py    status, plot and report
    export.py      export
    run.py         Run and load

    request.py     From a call's arguments to words and a config; values.py writes each value
    process.py     Leaving the calling process as it was, and raising for exit codes

Unlike a command, a function raises exceptions. Slow imports are inside the functions, so that
reading a run imports neither torch nor Hydra.
"""
