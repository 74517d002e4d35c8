"""What a plot shows, apart from how it is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from rlx.analysis.plot.curves import Points, Pooled


@dataclass(frozen=True, eq=False)
class Line:
    """One labelled curve, with its raw points and its band."""

    label: str
    curve: Points
    raw: list[Points] = field(default_factory=list)
    runs: int = 1  # those that share a history are one
    all_runs: int = 1
    pooled: Pooled | None = None
    evaluations: Points | None = None
    remark: str = ""
    is_cut: bool = False  # it shows evaluations in which eval.max_steps cut episodes
    went_silent: bool = False
    band_label: str = ""  # where its band is not the chart's


@dataclass(frozen=True)
class Panel:
    """The lines of one environment and one quantity."""

    title: str
    lines: list[Line]
    x_label: str
    x_unit: int  # x is divided by this: seconds in the unit of a time axis, else 1
    y_label: str = ""
    x_scale: Literal["count", "linear", "log"] = "count"  # a count starts at 0
    x_names: Sequence[str] = ()  # for an axis of categories, which lie at 0, 1, 2...


@dataclass(frozen=True)
class Chart:
    """All that a plot shows, before it is drawn."""

    title: str
    band_label: str
    panels: list[Panel]
    columns: int | None = None  # None leaves it to the figure's shape

    @property
    def y_label(self) -> str:
        """That of the first panel."""
        return self.panels[0].y_label
