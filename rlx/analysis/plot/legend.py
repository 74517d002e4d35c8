"""One colour and one legend entry for each label, over all panels of a chart."""

from dataclasses import dataclass

from rlx.analysis.plot.content import Chart, Line
from rlx.analysis.text import CUT

# Okabe and Ito's colour-blind-safe palette, with Paul Tol's wine for its faint yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#000000")


@dataclass(frozen=True)
class Entry:
    """The text and style of one label."""

    text: str
    colour: str
    lap: int  # how often the colours had been used up before this entry


def legend_entries(chart: Chart) -> dict[str, Entry]:
    """A legend entry for each label, shared by all panels."""
    by_label: dict[str, list[Line]] = {}
    for panel in chart.panels:
        for line in panel.lines:
            by_label.setdefault(line.label, []).append(line)
    return {
        label: Entry(_text(lines), COLOURS[place % len(COLOURS)], place // len(COLOURS))
        for place, (label, lines) in enumerate(by_label.items())
    }


def _text(lines: list[Line]) -> str:
    counts = [line.runs for line in lines if len(line.curve)] or [0]
    fewest, most = min(counts), max(counts)
    remarks = [lines[0].remark] if all(line.remark for line in lines) else []
    if any(line.all_runs > line.runs for line in lines):
        independent = str(most) if fewest == most else f"{fewest} to {most}"
        remarks.append(f"{max(line.all_runs for line in lines)} runs, {independent} independent")
    elif most > 1:
        remarks.append(f"{most} runs" if fewest == most else f"{fewest} to {most} runs")
    if any(line.is_cut for line in lines):
        remarks.append(CUT)
    return f"{lines[0].label} ({', '.join(remarks)})" if remarks else lines[0].label
