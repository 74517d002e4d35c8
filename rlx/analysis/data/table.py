# MOVED
# ruff: noqa
from rlx.analysis.dataframes import load_episodes, write_csv
