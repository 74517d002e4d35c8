"""Runs on disk. Start with `run.Run`. Nothing here loads torch.

folder.py       The name of every file in a run or a sweep
record.py       The contents of run.json; sweep.py has those of sweep.json
run.py          `Run`: an open run, with its record and its configuration
checkpoints.py  Listing, choosing, committing and pruning checkpoints
logs.py         Evaluations, the latest episodes and TensorBoard's scalars
final_scores.py A finished run's baselines and held-out test
trace.py        The file with a row for each step of an evaluation
recovery.py     Rewinding a run to a checkpoint, and rebuilding a lost record
history.py      What a run was trained with at each step; python_code.py describes its objects
experiment.py   Which runs are repeats of one another
discovery.py    Finding logs under a path, and filtering runs
migration.py    Everything that is known about earlier formats
"""
