"""The options of `rlx plot` and `rlx report`."""

from typing import Annotated, Literal

from pydantic import Field

from rlx.config.settings import Count, Integer, Number, Positive, PositiveCount, section, setting

Inches = Annotated[Number, Field(ge=2, le=50)]
FrameSkip = Annotated[Integer, Field(ge=1, le=1000)]
Smoothing = Literal["mean", "median", "exponential"]
Band = Literal["ci", "std", "range", "none"]
Score = Literal["train", "eval", "success", "eval_success", "test"]
AggregateFigure = Literal["metrics", "profile", "efficiency"]
X_AXES = ("timesteps", "frames", "episodes", "walltime")
WINDOW = 100  # the episodes that a curve or a score is smoothed over, by default
_LABELS_HELP = "Rename and order: [a,b] for each path or group, or '{ppo:PPO,a2c:A2C}'."


@section
class ReadingOptions:
    """The keys shared by all commands that read Monitor logs."""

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

    x: str | None = setting(
        None,
        "timesteps, frames, episodes or walltime; or a swept key, for final values against it.",
    )
    y: str = setting(
        "reward", "reward, eval, success, length, or anything logged (train/value_loss); or a,b,c."
    )
    window: PositiveCount | None = setting(
        None, "Points to smooth over. Default: 100 episodes; other quantities are not smoothed."
    )
    smooth: Smoothing = setting("mean", "mean, median or exponential.")
    by: str | None = setting(
        None, "Pool by config keys (algo,n_envs), run or parent; or split by rank, env or file."
    )
    labels: str | None = setting(None, _LABELS_HELP)
    band: Band | None = setting(
        None, "Around pooled runs: ci (95%), std, range or none. Default: ci; range for 2 runs."
    )
    raw: bool | None = setting(
        None, "Show single episodes as dots. Default: for up to 4 unpooled curves."
    )
    eval: bool = setting(False, "Overlay evaluation scores.")
    x_max: Positive | None = setting(None, "Leave out episodes past this x (walltime in seconds).")
    episode: Count | None = setting(None, "Which episode of a trace to draw. Default: 0.")
    title: str | None = setting(None, "Default: the environment.")
    xlabel: str | None = setting(None, "Replaces the label of the x axis.")
    ylabel: str | None = setting(None, "Replaces the label of the y axis.")
    width: Inches | None = setting(None, "The figure's width in inches. Default: to fit.")
    height: Inches | None = setting(None, "The figure's height in inches. Default: to fit.")
    dpi: Annotated[Integer, Field(ge=30, le=1200)] = setting(200, "Dots per inch of a png.")
    out: str | None = setting(None, "The figure: .png, .svg or .pdf. Default: plot.png.")
    csv: str | None = setting(None, "Also write the merged episodes to this file.")
    terminal: bool = setting(False, "Draw in the terminal; writes a figure only with out=.")
    follow: bool = setting(False, "Redraw as the logs grow, until training ends.")
    interval: Positive = setting(2, "Seconds between checks of the logs, with follow=true.")


@section
class ReportOptions(ReadingOptions):
    """The keys of `rlx report`."""

    score: Score = setting(
        "train", "What is ranked: train, eval, test, success or eval_success. A search has its own."
    )
    window: PositiveCount = setting(WINDOW, "A score is the mean of this many episodes.")
    target: Number | None = setting(None, "Also give the steps and the time to reach this score.")
    by: str | None = setting(None, "Pool by these config keys (algo,n_envs), run or parent.")
    labels: str | None = setting(None, _LABELS_HELP)
    reference: str | None = setting(
        None, "A CSV file of env,low,high: the scores that become 0 and 1 across environments."
    )
    format: Literal["text", "json", "markdown", "latex", "csv"] = setting(
        "text", "text, json, markdown, latex or csv."
    )
    out: str | None = setting(
        None, "Also write a .html, .md, .json, .tex or .csv file; or a figure: .png, .svg or .pdf."
    )
    figure: AggregateFigure = setting(
        "metrics", "Which figure across environments out= writes: metrics, profile or efficiency."
    )
    width: Inches | None = setting(None, "The width of that figure, in inches.")
    height: Inches | None = setting(None, "The height of that figure, in inches.")
