"""Running many jobs: a grid (`rlx train -m`) in grid.py, and a search (`rlx tune`) in search.py.

Both plan and check their jobs with planning.py, and run them with the `JobRunner` of jobs.py.
"""
