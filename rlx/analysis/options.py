"""The options of `rlx plot` and `rlx report`."""

from typing import Annotated, Literal

from pydantic import Field

from rlx.config.validation import Integer, Number, Positive, PositiveCount, section, setting

Inches = Annotated[Number, Field(ge=2, le=50)]
FrameSkip = Annotated[Integer, Field(ge=1, le=1000)]
Method = Literal["mean", "median", "exponential"]
Band = Literal["ci", "std", "range", "none"]


@section
class ReadingOptions:
    """The keys that every command that reads logs has."""

    window: PositiveCount = setting(100, "Episodes to smooth over.")
    strict: bool = setting(False, "Make damage in a log an error.")
    frame_skip: FrameSkip | None = setting(
        None, "Frames in an agent step, for other tools' logs. Default: 4 on Atari, else 1."
    )
    lengths: Literal["frames", "steps"] | None = setting(
        None, "What l counts in other tools' Atari logs: frames or steps. Default: by its size."
    )


@section
class PlotOptions(ReadingOptions):
    """The keys of `rlx plot`."""

    x: Literal["timesteps", "frames", "episodes", "walltime"] | None = setting(
        None, "timesteps, frames, episodes or walltime. Default: what the logs count."
    )
    y: str = setting("reward", "reward, length, or any extra column.")
    smooth: Method = setting("mean", "mean, median or exponential.")
    by: str | None = setting(
        None, "Pool by config keys (algo,n_envs), run or parent; or split by rank, env or file."
    )
    band: Band | None = setting(
        None, "Around pooled runs: ci (95%), std, range or none. Default: ci; range for 2 runs."
    )
    raw: bool | None = setting(None, "Faint single episodes. Default: for up to 4 unpooled curves.")
    eval: bool = setting(False, "Overlay evaluation scores.")
    x_max: Positive | None = setting(None, "Leave out episodes past this x (walltime in seconds).")
    title: str | None = setting(None, "Default: the environment.")
    xlabel: str | None = setting(None, "Replaces the label of the x axis.")
    ylabel: str | None = setting(None, "Replaces the label of the y axis.")
    width: Inches | None = setting(None, "Of the figure, in inches. Default: fits the contents.")
    height: Inches | None = setting(None, "Of the figure, in inches. Default: fits the contents.")
    dpi: Annotated[Integer, Field(ge=30, le=1200)] = setting(200, "Dots per inch of a png.")
    out: str | None = setting(None, "The figure: .png, .svg or .pdf. Default: plot.png.")
    csv: str | None = setting(None, "Also write the merged episodes to this file.")
    terminal: bool = setting(False, "Draw in the terminal; writes a figure only with out=.")
    follow: bool = setting(False, "Redraw as the logs grow, until training ends.")
    interval: Positive = setting(2, "Seconds between looks at the logs, with follow=true.")


@section
class ReportOptions(ReadingOptions):
    """The keys of `rlx report`."""

    target: Number | None = setting(None, "Also give the steps and the time to reach this score.")
    by: str | None = setting(None, "Pool by these config keys (algo,n_envs), run or parent.")
    format: Literal["text", "json", "markdown"] = setting("text", "text, json or markdown.")
    out: str | None = setting(None, "Also write the report to a .html, .md or .json file.")
