import contextlib
import subprocess
import sys
import time

import pytest
from analysis.logs import csv_rows, header, rlx_run, sb3_log, svg_texts, write

from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.command import follow, save_run_curve
from rlx.monitor.writer import MonitorWriter
from rlx.runs.folder import SweepFolder


def test_three_episodes_give_a_figure_and_a_table(rlx, tmp_path):
    rlx_run(tmp_path / "day" / "run", [1, 2, 6], workers=[(0, 0), (0, 1)])
    outcome = rlx("plot", "day", "csv=new/episodes.csv")
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out == "Wrote day/plot.png\nWrote new/episodes.csv\n"
    assert (tmp_path / "day" / "plot.png").read_bytes().startswith(b"\x89PNG")
    wanted = ("run", "source", "timesteps", "walltime", "r", "l", "smoothed")
    assert [[row[name] for name in wanted] for row in csv_rows(tmp_path / "new/episodes.csv")] == [
        ["run", "0.0.monitor.csv", "100", "1", "1", "10", "1"],
        ["run", "0.1.monitor.csv", "200", "2", "2", "10", "1.5"],
        ["run", "0.0.monitor.csv", "300", "3", "6", "10", "3"],
    ]


def test_nothing_is_written_into_another_tools_folder(rlx, tmp_path):
    log = sb3_log(tmp_path / "logs" / "0.monitor.csv", [1])
    assert rlx("plot", "logs").out == "Wrote plot.png\n"
    assert list(log.parent.iterdir()) == [log]


def test_a_pdf_has_the_size_asked_for_and_no_type_3_font(rlx, tmp_path):
    sb3_log(tmp_path / "0.monitor.csv", [1, 2])
    rlx("plot", ".", "out=a.pdf", "width=4", "height=3")
    content = (tmp_path / "a.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 288 216 ]" in content and b"/Type3" not in content


def test_names_are_not_taken_as_markup_or_formulas(rlx, tmp_path):
    names = ["=1+1", "_hidden", r"$\frac$ é_x"]
    for name in names:
        write(tmp_path / name / "0.monitor.csv", header() + "r,l,t,@x\n-1,2,3,=cmd()\n")
    labels = ["title=Cost in $, 1$ a_step", "xlabel=<x>", "ylabel=50%"]
    assert rlx("plot", ".", "out=a.svg", "csv=a.csv", *labels).code == 0
    assert {*names, "Cost in $, 1$ a_step", "<x>", "50%"} <= set(svg_texts(tmp_path / "a.svg"))
    rows = csv_rows(tmp_path / "a.csv")
    assert {row["run"] for row in rows} == {"'=1+1", *names[1:]}
    assert (rows[0]["'@x"], rows[0]["r"]) == ("'=cmd()", "-1")


def test_the_cut_off_and_the_plotted_column_apply_to_the_table(rlx, tmp_path):
    write(tmp_path / "0.monitor.csv", "r,l,t,won\n5,10,1,True\n5,10,2,False\n5,10,3,True\n")
    rlx("plot", ".", "y=won", "x=episodes", "x_max=2", "csv=a.csv", "terminal=true")
    assert [row["smoothed"] for row in csv_rows(tmp_path / "a.csv")] == ["1", "0.5"]


def test_damage_is_a_warning_and_with_strict_an_error(rlx, tmp_path):
    write(tmp_path / "0.monitor.csv", header() + "r,l,t\n1,2,3\n" + "1-2,3,4\n" * 100)
    write(tmp_path / "cpu_monitor.csv", "time,cpu,mem\n1,2,3\n")
    lenient = rlx("plot", ".", "terminal=true")
    assert lenient.code == 0 and len(lenient.err.splitlines()) == 2
    assert "0.monitor.csv: dropped lines 4, 5, 6, 7, 8 and 95 more" in lenient.err
    assert "several writers" in lenient.err and "cpu_monitor.csv: skipped" in lenient.err
    strict = rlx("plot", ".", "strict=true")
    assert strict.code == 2 and "0.monitor.csv" in strict.err
    assert not (tmp_path / "plot.png").exists()


def test_rows_sorted_in_a_spreadsheet_are_pointed_out(rlx, tmp_path):
    write(tmp_path / "0.monitor.csv", "r,l,t\n" + "".join(f"1,2,{20 - t}\n" for t in range(10)))
    assert "sorted in a spreadsheet" in rlx("plot", ".", "terminal=true").err


def test_the_terminal_plot_draws_each_curve_and_writes_no_file(rlx, tmp_path):
    rlx_run(tmp_path / "0", range(2000), algo="a2c")
    rlx_run(tmp_path / "1", range(0, 4000, 2), algo="ppo")
    text = rlx("plot", ".", "terminal=true", "window=1").out
    assert "** a2c: 1,999" in text and "oo ppo: 3,998" in text and "200k" in text
    assert text.count("*") > 40 and "\x1b" not in text
    assert not list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("rewards", [[7], [0, 0], [1e308, -1e308], [1e-300, 2e-300]])
def test_degenerate_curves_are_drawn(rlx, tmp_path, rewards):
    sb3_log(tmp_path / "0.monitor.csv", rewards)
    outcome = rlx("plot", ".", "terminal=true", "out=a.svg", "window=1")
    assert (outcome.code, outcome.err) == (0, "")
    assert "Reacher-v5" in svg_texts(tmp_path / "a.svg")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name a folder"),
        ("nowhere", "No such file or folder: nowhere"),
        ("empty", "No Monitor logs"),
        ("run --window 50", "window=50"),
        ("run windw=5", "Did you mean window?"),
        ("run window=0", "window=0 is not valid"),
        ("run x=steps", "Did you mean timesteps?"),
        ("run y=rewrd out=new/a.png", "Did you mean reward?"),
        ("text y=note", "holds no numbers"),
        ("run by=algo.learning_rat", "Did you mean algo.learning_rate?"),
        ("text by=algo", "record no settings"),
        ("run x_max=1", "No episode ends by x_max=1"),
        ("run y=length eval=true", "needs y=reward"),
        ("run out=a.bmp", ".png, .svg, .pdf"),
        ("run out=empty", "is a folder"),
        ("run out=run/run.json/a.png", "is not a folder"),
        (f"run out={'a' * 300}.png", "Cannot write"),
        ("run csv=run/monitor/0.0.monitor.csv", "one of the logs being read"),
        ("run width=50 height=50 dpi=1200", "too large"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing_behind(rlx, tmp_path, arguments, message):
    rlx_run(tmp_path / "run", [1, 2])
    write(tmp_path / "text" / "monitor.csv", "r,l,t,note\n1,2,3,hello\n")
    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    outcome = rlx("plot", *arguments.split())
    assert outcome.code == 2 and message in outcome.err
    assert set(tmp_path.rglob("*")) == before


def test_a_run_without_episodes_is_refused_with_the_reason(rlx, tmp_path):
    run = rlx_run(tmp_path / "run", [], state="running", timesteps=800)
    lock = run.lock()
    live = rlx("plot", "run")
    lock.release()
    assert live.code == 2 and "at 800 steps and no episode has ended yet" in live.err
    assert "stopped (killed)" in rlx("plot", "run").err
    assert not save_run_curve(run) and not run.curve.exists()


def test_a_runs_curve_is_saved_in_its_folder(tmp_path):
    run = rlx_run(tmp_path, [1, 2])
    assert save_run_curve(run)
    assert run.curve.read_bytes().startswith(b"\x89PNG")


def test_plotting_loads_neither_torch_nor_pandas_nor_pyplot(tmp_path):
    rlx_run(tmp_path / "ours", [1, 2])
    write(tmp_path / "0.monitor.csv", "r,l,t,won\n1,2,3,True\nbad\n1,2,4,False\n")
    script = (
        "import sys; from rlx.cli.main import main; assert main(['plot', '.']) == 0;"
        "print({'torch', 'stable_baselines3', 'pandas', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.endswith("set()\n")


@pytest.mark.parametrize(("command", "library"), [("status", "pyarrow"), ("report", "pandas")])
def test_other_commands_do_not_import_what_they_do_not_use(tmp_path, command, library):
    rlx_run(tmp_path / "run", [1, 2])
    script = (
        f"import sys; from rlx.cli.main import main; assert main(['{command}', '.']) == 0;"
        f"assert not {{'{library}', 'matplotlib'}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_follow_waits_for_episodes_keeps_up_and_ends_with_the_run(tmp_path):
    run = rlx_run(tmp_path / "run", [], state="running")
    table = tmp_path / "a.csv"
    lock = run.lock()
    command = [sys.executable, "-m", "rlx", "plot", run.path, "follow=true", "interval=0.05"]
    process = subprocess.Popen([*command, f"csv={table}"], stderr=subprocess.PIPE, text=True)
    try:
        assert "Waiting for the first episode" in process.stderr.readline()
        with contextlib.closing(MonitorWriter(run.monitor(0, 0), {}, ["step"])) as writer:
            writer.write(1, 10, 1, [10])
            while not table.exists():
                assert process.poll() is None
                time.sleep(0.05)
            writer.write(2, 10, 2, [20])
        lock.release()
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.communicate()
    assert [row["r"] for row in csv_rows(table)] == ["1", "2"]


def test_follow_goes_on_between_the_jobs_of_a_sweep(tmp_path):
    sweep = SweepFolder(tmp_path)
    write(sweep.record_file, "{}")
    lock = sweep.lock()
    rlx_run(tmp_path / "0", [1])
    updates = follow([tmp_path], PlotOptions(interval=0.01))
    assert len(next(updates)) == 1
    rlx_run(tmp_path / "1", [2], seed=1)
    lock.release()
    assert [len(runs) for runs in updates] == [2]
