import numpy as np
import pytest
from analysis.logs import rlx_run, sb3_log

from rlx.analysis.curves import Points, pool, thin_curve, thin_scatter
from rlx.analysis.loading import load_runs
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.chart import build_chart
from rlx.analysis.plot.figure import draw
from rlx.analysis.text import tick_labels
from rlx.runs.logs import Evaluation, append_evaluation


def chart_of(path, **options):
    return build_chart(load_runs([path]), PlotOptions(**options))


def legend_of(path, **options):
    return [entry.text for entry in chart_of(path, **options).legend().values()]


@pytest.fixture
def sweep(tmp_path):
    """Each algorithm and environment brings tuned values that the user never typed."""
    for env_id, gamma in (("CartPole-v1", 0.98), ("Hopper-v5", 0.999)):
        for algo, n_steps in (("a2c", 5), ("ppo", 32)):
            for seed in range(2):
                rlx_run(
                    tmp_path / f"{env_id}-{algo}-{seed}",
                    [seed, 2 + seed],
                    env_id=env_id,
                    algo=algo,
                    seed=seed,
                    tuned={"gamma": gamma, "n_steps": n_steps},
                    overrides=[f"env={env_id}", f"algo={algo}", f"seed={seed}"],
                )
    return tmp_path


def test_a_sweep_pools_seeds_in_one_panel_per_environment(sweep):
    chart = chart_of(sweep, window=1)
    assert [panel.title for panel in chart.panels] == ["CartPole-v1", "Hopper-v5"]
    assert legend_of(sweep) == ["a2c (2 runs)", "ppo (2 runs)"]
    assert list(chart.panels[1].lines[0].curve.y[[0, -1]]) == [0.5, 2.5]
    assert (chart.band_label, chart.panels[1].lines[0].pooled.high[0]) == ("range of runs", 1)
    assert chart_of(sweep, by="env").band_label == "95% confidence interval"


@pytest.mark.parametrize(
    ("by", "legend"),
    [
        ("algo", ["a2c (2 runs)", "ppo (2 runs)"]),
        ("env", ["cartpole-v1 (4 runs)", "hopper-v5 (4 runs)"]),
        ("seed", ["seed=0 (2 runs)", "seed=1 (2 runs)"]),
        ("n_steps", ["n_steps=5 (2 runs)", "n_steps=32 (2 runs)"]),
        ("algo,seed", ["a2c, seed=0", "a2c, seed=1", "ppo, seed=0", "ppo, seed=1"]),
    ],
)
def test_by_groups_by_any_key(sweep, by, legend):
    assert legend_of(sweep, by=by) == legend


def test_a_typed_key_names_the_groups_before_the_values_that_follow_from_it(tmp_path):
    for steps in (8, 16):
        tuned = {"batch_size": 4 * steps, "n_steps": steps}
        rlx_run(tmp_path / str(steps), [1], tuned=tuned, overrides=[f"algo.n_steps={steps}"])
    assert legend_of(tmp_path) == ["n_steps=8", "n_steps=16"]


def test_a_setting_that_was_not_typed_still_separates_runs(tmp_path):
    for gamma in (0.9, 0.99):
        rlx_run(tmp_path / str(gamma), [1], tuned={"gamma": gamma})
    assert legend_of(tmp_path) == ["gamma=0.9", "gamma=0.99"]


@pytest.mark.parametrize(
    ("folders", "by", "legend"),
    [
        ("a/seed7 a/seed42 b/seed7", None, ["a (2 runs)", "b/seed7"]),
        ("ppo/X-v1_1 ppo/X-v1_2 sac-0 sac-1", None, ["ppo/X-v1 (2 runs)", "sac (2 runs)"]),
        ("batch_32 batch_64 lr_0.1 lr_0.2", None, ["batch_32", "batch_64", "lr_0.1", "lr_0.2"]),
        ("a/x a/y b/x", "parent", ["a (2 runs)", "b"]),
        ("a_0 a_1", "run", ["a_0", "a_1"]),
    ],
)
def test_other_tools_seeds_are_known_by_their_folders(tmp_path, folders, by, legend):
    for folder in folders.split():
        sb3_log(tmp_path / folder / "0.monitor.csv", [1, 2])
    assert legend_of(tmp_path, by=by) == legend


def test_another_tools_run_from_far_away_has_a_short_label(tmp_path):
    rlx_run(tmp_path / "ours", [1], env_id="Reacher-v5")
    sb3_log(tmp_path / "some" / "where" / "zoo" / "0.monitor.csv", [1])
    assert legend_of(tmp_path) == ["ppo", "zoo"]


def test_the_band_is_students_interval_and_no_run_is_extrapolated():
    x = np.array([0.0, 100.0])
    curves = [Points(x, x * 0 + 1), Points(x, x * 0 + 2), Points(x / 2, x * 0 + 6)]
    pooled = pool(curves, "ci")
    all_three = pooled.mean.x <= 50
    assert set(pooled.mean.y[all_three]) == {3} and set(pooled.mean.y[~all_three]) == {1.5}
    assert pooled.high[0] == pytest.approx(3 + 4.3027 * np.sqrt(7 / 3), abs=1e-3)
    assert pooled.mean.x[-1] == 100
    assert np.isnan(pool(curves[1:], "ci").low[-1])
    assert (pool(curves, "range").low[0], pool(curves, "std").low[-1]) == (1, 1.5 - 0.5**0.5)


def test_atari_logs_in_frames_and_in_steps_share_one_correct_axis(tmp_path):
    sb3_log(tmp_path / "sb3" / "0.monitor.csv", [1, 2], 400, env_id="MsPacmanNoFrameskip-v4")
    alone = chart_of(tmp_path, y="length", window=1)
    assert (alone.panels[0].x_label, alone.panels[0].y_label) == (
        "Frames",
        "Episode length (frames)",
    )
    assert list(alone.panels[0].lines[0].curve.x) == [400, 800]

    rlx_run(tmp_path / "ours", [1, 2], env_id="ALE/MsPacman-v5", frame_skip=4)
    for x, label, expected in ((None, "Timesteps", [100, 200]), ("frames", "Frames", [400, 800])):
        (panel,) = chart_of(tmp_path, x=x).panels
        assert panel.x_label == label
        assert [list(line.curve.x) for line in panel.lines] == [expected, expected]
    assert chart_of(tmp_path, y="length").panels[0].lines[1].curve.y[0] == 100


def test_a_worker_that_went_silent_is_named(tmp_path):
    run = rlx_run(tmp_path, range(400), workers=[(0, 0), (0, 1), (1, 0), (2, 0)])
    for rank, lines in ((1, 22), (2, 2)):
        path = run.monitor(rank, 0)
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:lines]))
    silent = ["silent after 7.9k", "no episodes"]
    assert legend_of(tmp_path, by="rank") == [
        "rank 0",
        f"rank 1 ({silent[0]})",
        f"rank 2 ({silent[1]})",
    ]
    assert legend_of(tmp_path, by="env")[:3] == ["env 0.0", "env 0.1", f"env 1.0 ({silent[0]})"]


def test_a_rank_that_never_started_is_named(tmp_path):
    rlx_run(tmp_path, [1, 2], config={"hardware": {"ranks": 2, "nodes": 1}})
    assert legend_of(tmp_path, by="rank") == ["rank 0", "rank 1 (no episodes)"]


@pytest.mark.parametrize(("x", "place"), [("timesteps", 250), ("walltime", 2.5), ("episodes", 2.5)])
def test_evaluations_are_placed_on_any_axis(tmp_path, x, place):
    append_evaluation(rlx_run(tmp_path, [1, 2, 3]), Evaluation(250, 9.0, 0, 9, 9, 5, 0))
    points = chart_of(tmp_path, x=x, eval=True).panels[0].lines[0].evaluations
    assert (list(points.x), list(points.y)) == ([place], [9])


def test_sb3s_evaluations_are_overlaid_too(tmp_path):
    sb3_log(tmp_path / "0.monitor.csv", [1, 2])
    np.savez(tmp_path / "evaluations.npz", timesteps=[50], results=[[1.0, 3.0]])
    assert list(chart_of(tmp_path, eval=True).panels[0].lines[0].evaluations.y) == [2]


def test_thinning_keeps_the_shape_the_ends_and_the_extremes():
    x = np.arange(200_000)
    thin = thin_curve(Points(x, x * 2.0))
    assert len(thin) < 1100 and thin.x[0] < 200 and thin.x[-1] == 199_999
    np.testing.assert_allclose(thin.y, thin.x * 2)
    dots = thin_scatter(Points(x, np.where(x == 12_345, -7.0, 1.0)), 1000)
    assert len(dots) < 1100 and dots.y.min() == -7


def test_ticks_are_short_and_exact():
    assert tick_labels([0, 2e5, 1e6, 1.25e6]) == ["0", "200k", "1M", "1.25M"]
    assert tick_labels([100_010, 100_020]) == ["100.01k", "100.02k"]
    assert tick_labels([-0.1, 1e-17, 0.1 + 0.2]) == ["-0.1", "0", "0.3"]


def test_the_legend_of_thirty_runs_fits_the_figure_and_hides_no_data(tmp_path):
    for job in range(30):
        rlx_run(tmp_path / str(job), [job, job], tuned={"learning_rate": job / 1e4})
    figure = draw(chart_of(tmp_path), PlotOptions())
    figure.draw_without_rendering()
    legend, (axes,) = figure.legends[0], figure.axes
    box = legend.get_window_extent()
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1 and box.y0 >= 0
    assert box.y1 <= axes.get_tightbbox().y0
    assert len({(line.get_color(), line.get_marker()) for line in legend.legend_handles}) == 30
