"""evaluations.csv: one row for each evaluation during training."""

import contextlib
import dataclasses
from dataclasses import dataclass

from rlx.runs.folder import RunFolder
from rlx.system.atomic import AppendOnlyFile


@dataclass(frozen=True)
class Evaluation:
    """The returns of one evaluation, summarised."""

    step: int
    mean: float
    std: float
    ci_low: float  # the 95% interval of the mean; NaN for a single episode
    ci_high: float
    episodes: int
    capped: int  # episodes that were cut at the step cap


_FIELDS = dataclasses.fields(Evaluation)


def append_evaluation(run: RunFolder, evaluation: Evaluation) -> None:
    """Add a row to the run's evaluations.csv."""
    with contextlib.closing(AppendOnlyFile(run.evaluations)) as file:
        header = "" if file.size else ",".join(field.name for field in _FIELDS) + "\n"
        row = ",".join(map(str, dataclasses.astuple(evaluation)))
        file.write(f"{header}{row}\n".encode())


def read_evaluations(run: RunFolder) -> list[Evaluation]:
    """The whole rows of the run's evaluations.csv."""
    try:
        lines = run.evaluations.read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return []
    evaluations = []
    for line in lines[1:]:
        with contextlib.suppress(ValueError):
            cells = zip(_FIELDS, line.split(","), strict=True)
            evaluations.append(Evaluation(*(field.type(cell) for field, cell in cells)))  # type: ignore[operator]
    return evaluations
