"""Starting, resuming and forking runs. Start with start.py, which reads from top to bottom.

checks.py    What must hold before anything on disk changes
creation.py  Claiming the folder of a new run
forking.py   A new run that continues from another run's checkpoint
repair.py    Restoring damaged files before a resume
messages.py  What a run tells its user at its start and its end
rank.py      One rank's training; supervisor.py watches several, and slurm.py submits them
"""
