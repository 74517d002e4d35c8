import itertools
import json

import numpy as np
import pytest
from analysis.logs import csv_rows, rlx_run, sb3_log, write
from matplotlib.text import Text

from rlx.analysis.loading import load_runs
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.chart import build_chart
from rlx.analysis.plot.figure import draw
from rlx.runs.logs import Evaluation, append_evaluation, event_files, read_points
from rlx.training.metrics import TensorBoardLogger

GAMES = "MontezumaRevengeWithKeys-v15", "InvertedDoublePendulum-v5", "MiniGrid-DoorKey-16x16-v0"


def chart_of(path, **options):
    return build_chart(load_runs([path]), PlotOptions(**options))


@pytest.fixture
def seeds(tmp_path):
    for seed in range(3):
        run = rlx_run(tmp_path / str(seed), [1, 2, 3, 4], seed=seed)
        logger = TensorBoardLogger(run, 0)
        for step in 200, 400:
            append_evaluation(run, Evaluation(step, step + seed, 1, step - 5, step + 5, 5, 0))
            logger.log(step, {"train/value_loss": seed * step, "lab/a,b": 7})
        logger.close()
    return tmp_path


def test_evaluations_and_logged_quantities_are_pooled_in_one_figure(seeds):
    panels = chart_of(seeds, y="reward,eval,value_loss").panels
    labels = ["Episode return, mean of 100", "Evaluation return", "train/value_loss"]
    assert [panel.y_label for panel in panels] == labels
    evaluation, loss = (panel.lines[0] for panel in panels[1:])
    assert (list(evaluation.curve.x), list(evaluation.curve.y)) == ([200, 400], [201, 401])
    assert evaluation.pooled.high[0] == pytest.approx(201 + 4.3027 / 3**0.5, abs=1e-3)
    assert (list(loss.curve.y[[0, -1]]), loss.runs) == ([200, 400], 3)
    assert chart_of(seeds, y="lab/a,b").panels[0].lines[0].curve.y[0] == 7
    assert chart_of(seeds, y="value_loss", window=2).panels[0].lines[0].curve.y[-1] == 300


def test_one_runs_evaluations_have_the_band_of_their_episodes(seeds):
    line = chart_of(seeds / "0", y="eval").panels[0].lines[0]
    assert (list(line.pooled.low), line.band_label) == ([195, 395], "95% interval over episodes")


def test_the_table_of_a_logged_quantity_has_its_values(rlx, seeds):
    assert rlx("plot", "2", "y=[eval,value_loss]", "csv=t.csv", "terminal=true").code == 0
    found = [(row["quantity"], row["timesteps"], row["value"]) for row in csv_rows(seeds / "t.csv")]
    assert found[1:3] == [("eval", "400", "402"), ("train/value_loss", "200", "400")]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("y=train/value_los", "Did you mean train/value_loss?"),
        ("y=success", "is_success"),
        ("y=eval by=rank", "Leave out by=rank"),
        ("y=eval x_max=100", "no value by x_max=100"),
        ("x=algo.learning_rat", "no axis, and no setting"),
    ],
)
def test_a_quantity_that_was_not_logged_is_refused(rlx, seeds, words, said):
    outcome = rlx("plot", ".", *words.split())
    assert outcome.code == 2 and said in outcome.err


def test_a_torn_or_zeroed_event_file_keeps_its_whole_events(tmp_path):
    logger = TensorBoardLogger(run := rlx_run(tmp_path, [1]), 0)
    for step in 1, 2:
        logger.log(step, {"a": step})
    logger.close()
    (path,) = event_files(run)
    whole = path.read_bytes()
    for content, steps in (whole[:-3], [1]), (whole + bytes(64), [1, 2]):
        path.write_bytes(content)
        assert [point.step for point in read_points(run)] == steps


def test_sb3s_evaluations_are_a_curve_too(tmp_path):
    sb3_log(tmp_path / "0.monitor.csv", [1, 2])
    np.savez(tmp_path / "evaluations.npz", timesteps=[50], results=[[1, 3]], successes=[[0, 1]])
    panels = chart_of(tmp_path, y="eval,eval_success").panels
    assert [list(panel.lines[0].curve.y) for panel in panels] == [[2], [0.5]]


@pytest.mark.parametrize(("window", "expected"), [(1, [5, 15]), (2, [5, 15]), (4, [5, 10])])
def test_episodes_that_end_together_make_one_point(tmp_path, window, expected):
    run = rlx_run(tmp_path, [], workers=[(0, 0), (0, 1)])
    for env, rewards in enumerate([(0, 10), (10, 20)]):
        rows = "".join(f"{reward},50,{at},{100 * at}\n" for at, reward in enumerate(rewards, 1))
        write(run.monitor(0, env), run.monitor(0, env).read_text() + rows)
    curve = chart_of(tmp_path, window=window).panels[0].lines[0].curve
    assert (list(curve.x), list(curve.y)) == ([100, 200], expected)


def test_final_scores_are_drawn_against_a_swept_key(tmp_path):
    for algo, (at, rate), seed in itertools.product("ab", enumerate([1e-5, 1e-3]), range(2)):
        tuned = {"learning_rate": rate}
        rlx_run(tmp_path / f"{algo}{at}{seed}", [at + seed], algo=algo, seed=seed, tuned=tuned)
    (panel,) = chart_of(tmp_path, x="learning_rate").panels
    assert (panel.x_label, panel.x_scale) == ("algo.learning_rate", "log")
    assert [line.label for line in panel.lines] == ["a", "b"]
    line = panel.lines[0]
    assert (list(line.curve.x), list(line.curve.y)) == ([1e-5, 1e-3], [0.5, 1.5])
    assert list(chart_of(tmp_path, x="algo").panels[0].x_names) == ["a", "b"]


def test_the_trials_of_a_search_share_one_line(tmp_path):
    for trial in range(1, 4):
        rlx_run(tmp_path / str(trial), [trial], tuned={"gamma": trial / 7, "tau": trial / 9})
    (line,) = chart_of(tmp_path, x="gamma").panels[0].lines
    assert list(line.curve.y) == [1, 2, 3]


@pytest.mark.parametrize(("count", "size"), [(1, (3.3, 2.6)), (3, (3.3, 2.6)), (12, (6.75, None))])
def test_no_text_overlaps_or_is_clipped_at_a_papers_width(tmp_path, count, size):
    for env, seed in itertools.product(range(count), range(3)):
        rewards = np.arange(20 if env else 300) * (1 + 9 * seed)
        rlx_run(tmp_path / f"{env}.{seed}", rewards, env_id=f"{GAMES[env % 3]}{env}", seed=seed)
    figure = draw(chart := chart_of(tmp_path), PlotOptions(width=size[0], height=size[1]))
    figure.draw_without_rendering()
    texts = [*figure.texts, *figure.legends[0].findobj(Text)]
    for axes, panel in zip(figure.axes, chart.panels, strict=True):
        assert axes.get_title().replace("\n", "") == panel.title
        band = panel.lines[0].pooled
        assert axes.get_ylim()[0] <= band.low.min() and band.high.max() <= axes.get_ylim()[1]
        for axis in axes.xaxis, axes.yaxis:
            low, high = axis.get_view_interval()
            ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
            shown = [label for at, label in ticks if low <= at <= high]
            assert len(shown) >= 2 and not any("000" in label.get_text() for label in shown)
            texts += [*shown, axis.label]
        texts.append(axes.title)
    boxes = [(text.get_text(), text.get_window_extent()) for text in texts if text.get_text()]
    assert [
        text for text, box in boxes if not all(figure.bbox.contains(*c) for c in box.corners())
    ] == []
    assert [(a, b) for (a, x), (b, y) in itertools.combinations(boxes, 2) if x.overlaps(y)] == []


def test_a_task_that_never_ends_is_plotted_and_ranked_by_what_is_logged_by_step(rlx, tmp_path):
    for seed in range(2):
        run = rlx_run(tmp_path / "runs" / str(seed), [], seed=seed, timesteps=400)
        logger = TensorBoardLogger(run, 0)
        for step in 200, 400:
            append_evaluation(run, Evaluation(step, step + seed, 1, step - 5, step + 5, 5, 0))
            logger.log(step, {"train/value_loss": seed * step})
        logger.close()
    chart = build_chart(load_runs([tmp_path], by_step=True), PlotOptions(y="eval,value_loss"))
    curves = [panel.lines[0].curve for panel in chart.panels]
    assert [[curve.y[0], curve.y[-1]] for curve in curves] == [[200.5, 400.5], [100, 200]]
    assert (list(curves[0].x), chart.panels[0].x_label) == ([200, 400], "Timesteps")
    assert rlx("plot", "runs", "y=eval", "follow=true", "csv=eval.csv").code == 0
    assert [float(row["value"]) for row in csv_rows(tmp_path / "eval.csv")] == [200, 400, 201, 401]
    assert "400.5 ± 0.7" in rlx("report", "runs", "score=eval", "out=page.html").out
    for words in "plot", "plot y=eval,length", "plot y=eval x=episodes", "report":
        refused = rlx(*words.split(), "runs")
        assert refused.code == 2 and "before any episode ended" in refused.err


@pytest.mark.parametrize(
    ("episodes", "elapsed", "seconds"),
    [(0, 8.0, [4, 8]), (1, 30.0, [2, 4]), (1, 2.5, [1.5, 2.5]), (4, 30.0, [2, 4])],
)
def test_the_time_of_steps_after_the_last_episode_is_estimated(
    rlx, tmp_path, episodes, elapsed, seconds
):
    run = rlx_run(tmp_path / "run", [1.0] * episodes, timesteps=400, elapsed=elapsed)
    for step in 200, 400:
        append_evaluation(run, Evaluation(step, step, 1, step - 5, step + 5, 5, 0))
    chart = build_chart(load_runs([tmp_path], by_step=True), PlotOptions(x="walltime", y="eval"))
    assert list(chart.panels[0].lines[0].curve.x) == seconds
    report = json.loads(rlx("report", "run", "score=eval", "target=400", "format=json").out)
    assert report["environments"][0]["groups"][0]["runs"][0]["seconds_to_target"] == seconds[1]


def test_an_sb3_log_without_episodes_is_placed_by_step_but_not_in_time(rlx, tmp_path):
    for name, rewards in ("ended", [1]), ("endless", []):
        sb3_log(tmp_path / name / "0.monitor.csv", rewards)
        np.savez(tmp_path / name / "evaluations.npz", timesteps=[50], results=[[1, 3]])
    for x, expected in ("timesteps", [[50], [50]]), ("walltime", [[1.25]]):
        lines = chart_of(tmp_path, x=x, y="eval", by="run").panels[0].lines
        assert [list(line.curve.x) for line in lines] == expected
    assert rlx("plot", "endless", "y=eval").code == 0
    assert "needs episodes" in rlx("plot", "endless", "y=eval", "x=walltime").err
    words = "report", "endless", "score=eval", "target=2"
    (group,) = json.loads(rlx(*words, "format=json").out)["environments"][0]["groups"]
    assert (group["target"]["median_steps"], group["target"]["median_seconds"]) == (50, None)
    assert rlx(*words, "out=page.html").code == 0
    assert "reached after 50 steps</dd>" in (tmp_path / "page.html").read_text()


def test_runs_without_episodes_do_not_change_the_default_band(seeds):
    for seed in range(2):
        rlx_run(seeds / f"late{seed}", [], seed=seed, algo="a2c")
    labels = [chart_of(seeds, band=band).band_label for band in (None, "ci", "range")]
    assert labels[0] == labels[1] != labels[2]
