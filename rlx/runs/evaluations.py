"""evaluations.csv: one row for each evaluation during training."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from rlx.runs.folder import RunFolder
from rlx.system.files import AppendOnlyFile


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
    success_rate: float | None = dataclasses.field(default=None, kw_only=True)


# The file has a last column for the success rate only if its first evaluation had one.
*_FIELDS, _SUCCESS = dataclasses.fields(Evaluation)


def best_of(evaluations: Sequence[Evaluation]) -> Evaluation:
    """The evaluation with the highest mean, less two standard errors; of equals, the latest.

    All share one estimate of the spread. So among evaluations of one size the highest mean wins,
    and one of few episodes wins only by more than luck would explain.
    """
    spread = max(evaluations, key=lambda each: (each.episodes, each.step)).std
    return max(
        evaluations, key=lambda each: (each.mean - 2 * spread / each.episodes**0.5, each.step)
    )


def append_evaluation(run: RunFolder, evaluation: Evaluation) -> None:
    """Add a row to the run's evaluations.csv."""
    with contextlib.closing(AppendOnlyFile(run.evaluations)) as file:
        has_success = evaluation.success_rate is not None
        if file.size:
            has_success = _SUCCESS.name.encode() in run.evaluations.read_bytes()
        names = [field.name for field in _FIELDS] + [_SUCCESS.name] * has_success
        cells = [getattr(evaluation, name) for name in names]
        header = "" if file.size else ",".join(names) + "\n"
        row = ",".join("" if cell is None else str(cell) for cell in cells)
        file.write(f"{header}{row}\n".encode())


def read_evaluations(run: RunFolder) -> list[Evaluation]:
    """The whole rows of the run's evaluations.csv."""
    try:
        header, *lines = run.evaluations.read_text(errors="replace").splitlines() or [""]
    except FileNotFoundError:
        return []
    evaluations = []
    for cells in (line.split(",") for line in lines):
        with contextlib.suppress(ValueError):
            rate = cells.pop() if _SUCCESS.name in header else ""
            values = [field.type(cell) for field, cell in zip(_FIELDS, cells, strict=True)]  # type: ignore[operator]
            evaluations.append(Evaluation(*values, success_rate=float(rate) if rate else None))
    return evaluations
