# MOVED
# ruff: noqa
from rlx.analysis.report.formats import as_text
from rlx.analysis.text import strict_json as as_json
