"""A search's summary as tables of text, which every format shares."""

from collections import Counter
from typing import Any

from rlx.analysis.report.finalists import finalists_table, score_format
from rlx.analysis.report.search import FEWEST_FOR_IMPORTANCE, SearchSummary
from rlx.analysis.text import (
    CUT,
    Section,
    Table,
    counted,
    marked_cut,
    printable,
    rounded_numbers,
    short_number,
)

MOST_TRIALS = 20
EXPLANATION = (
    "Trials are ranked by how far they got, and then by their evaluation there. Importance: how "
    "much a setting sets the best third apart (PED-ANOVA); it is rough with few trials."
)


def search_section(search: SearchSummary, most_trials: int | None = MOST_TRIALS) -> Section:
    """The finalists, the best trials, the progress and the importances."""
    tables = [_trials(search, most_trials), _rungs(search), _progress(search), _importances(search)]
    notes = []
    if search.finals:
        tables.insert(0, finalists_table(search.finals))
        notes += search.finals.verdict.splitlines()
    if search.edits and search.edits not in notes:
        notes.append(search.edits)
    if len(search.trials) > len(search.trials[:most_trials]):
        notes.append(f"These are the best {most_trials} of {len(search.trials)} trials.")
    for failure, count in Counter(each.failure for each in search.trials if each.failure).items():
        notes.append(f"{counted(count, 'trial')} failed: {failure}")
    if any(each.capped for each in search.trials) or any(each.capped for each in search.rungs):
        notes.append(f"(cut): episodes were {CUT}, so the score lacks their rest.")
    if not search.importances:
        notes.append(
            f"Importances need {FEWEST_FOR_IMPORTANCE} trials that do not all score the same, and "
            "the [tune] extra."
        )
    return Section(
        printable(search.title), [t for t in tables if t.rows], list(map(printable, notes))
    )


def _trials(search: SearchSummary, most: int | None) -> Table:
    show, trials = score_format(search.is_success), search.trials[:most]
    keys = list(dict.fromkeys(key for each in trials for key in each.settings))
    columns = [_texts([each.settings.get(key, "-") for each in trials]) for key in keys]
    rows = [
        [
            printable(each.trial or "-"),
            each.state,
            short_number(each.step) if each.step else "-",
            marked_cut(show(each.score), each.capped),
            *(column[at] for column in columns),
        ]
        for at, each in enumerate(trials)
    ]
    header = ["Trial", "State", "Steps", "Success" if search.is_success else "Eval"]
    header += [printable(key.removeprefix("algo.")) for key in keys]
    return Table(header, rows, range(2, len(header)))


def _rungs(search: SearchSummary) -> Table:
    show = score_format(search.is_success)
    rows = [
        [f"{each.step:,}", str(each.trials), marked_cut(show(each.best), each.capped)]
        for each in search.rungs
    ]
    return Table(["Rung", "Trials", "Best"], rows if len(rows) > 1 else [], range(3))


def _progress(search: SearchSummary) -> Table:
    show, total = score_format(search.is_success), len(search.trials)
    rows = [
        [
            f"{each.order} of {total}",
            marked_cut(show(each.score), each.capped),
            printable(each.trial),
        ]
        for each in search.progress
    ]
    return Table(["After trials", "Best so far", "Trial"], rows, range(3))


def _importances(search: SearchSummary) -> Table:
    rows = []
    for each in search.importances:
        values = each.best_values
        if all(type(value) in (int, float) for value in values) and len(set(values)) > min(
            3, len(values) - 1
        ):
            said = " to ".join(_texts([min(values), max(values)]))
        else:
            counts = Counter(_texts(values)).most_common(3)
            said = ", ".join(f"{value} ({count})" for value, count in counts)
        rows.append([printable(each.key), f"{each.share:.0%}", said])
    return Table(["Setting", "Importance", "In the best third"], rows, range(1, 2))


def _texts(values: list[Any]) -> list[str]:
    texts = [str(each).lower() if isinstance(each, bool) else printable(each) for each in values]
    short = rounded_numbers(texts)
    return [short[text] for text in texts]
