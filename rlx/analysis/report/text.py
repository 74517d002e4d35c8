# MOVED
# ruff: noqa
from rlx.analysis.report.formats import as_text
from rlx.analysis.text import Table, strict_json as as_json

as_columns = Table.as_text  # OLD
