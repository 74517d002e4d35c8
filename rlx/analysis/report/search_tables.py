# MOVED
# ruff: noqa
from rlx.analysis.report.search import EXPLANATION, search_section
