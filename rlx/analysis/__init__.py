"""Reading runs' logs, and turning them into curves, statistics, plots and reports.

`loading` reads each run into a `LoadedRun`. `grouping` decides which runs are seeds of one
configuration, and `quantities` which of their numbers are wanted. `plot/` draws those numbers, and
`report/` compares them. Nothing here imports torch or changes a run.
"""
