import re

import pytest
from analysis.logs import rlx_run, svg_texts
from matplotlib.figure import Figure

from rlx.api.analysis import plot, report, status
from rlx.errors import InputError


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [
        rlx_run(
            tmp_path / f"{algo}{seed}",
            [score + seed] * 2,
            algo=algo,
            seed=seed,
            tuned={"gamma": gamma},
            score=score + seed,
        ).path
        for algo, score, gamma in [("a2c", 1, 0.9), ("ppo", 5, 0.8)]
        for seed in range(2)
    ]


def test_status_is_a_table_that_can_be_sorted_and_filtered(runs):
    table = status(runs, sort="score", seed=[1, 7])
    columns = ["run", "algo", "seed", "score", "algo.gamma"]
    assert table[columns].values.tolist() == [
        ["ppo1", "ppo", 1, 6, 0.8],
        ["a2c1", "a2c", 1, 2, 0.9],
    ]
    assert "algo.learning_rate" not in table
    assert len(status(table["run"])) == 2
    assert status().empty


@pytest.mark.long
def test_plot_returns_a_figure_and_writes_only_what_is_asked_for(runs, tmp_path):
    before = set(tmp_path.rglob("*"))
    figure = plot(runs[0], runs[1:], y=["reward", "length"], algo="ppo", title="$a$")
    assert isinstance(figure, Figure) and len(figure.axes) == 2
    assert set(figure.axes[0].lines[0].get_ydata()) == {5.5}
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert set(tmp_path.rglob("*")) == before
    figure.savefig("own.svg")
    assert "$a$" in svg_texts(tmp_path / "own.svg")
    plot(runs, out=tmp_path / "out.svg")
    assert "a2c (2 runs)" in svg_texts(tmp_path / "out.svg")


def test_a_report_has_a_table_and_shows_itself_as_the_command_does(rlx, runs, tmp_path):
    rlx_run(tmp_path / "odd", [0], algo="<script>")
    found = report(".", window=2)
    rows = found.table[["configuration", "train"]].values.tolist()
    assert rows == [["ppo", 5.5], ["a2c", 1.5], ["<script>", 0]]
    assert f"{found}\n" == rlx("report", ".", "window=2").out
    page = found._repr_html_()
    assert "5.5 ± 0.707" in page and "&lt;script&gt;" in page and "<script" not in page
    assert r"\begin{tabular}" in str(report(runs, format="latex"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runs: plot(), "Name some runs"),
        (lambda runs: plot([]), "The list of runs is empty"),
        (lambda runs: status("nowhere"), "No such file or folder: nowhere"),
        (lambda runs: report(status(runs)), "pass the column 'run'"),
        (lambda runs: plot(runs, windw=3), "Did you mean window?"),
        (lambda runs: report(runs, score="best"), "score=best is not valid"),
        (lambda runs: report(runs, algo="sac"), "No run has algo=sac"),
    ],
)
def test_bad_arguments_are_refused(runs, call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call(runs)
