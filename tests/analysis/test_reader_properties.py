"""Properties of the Monitor writer and reader, on generated logs."""

import contextlib
import csv
import io
import tempfile
from pathlib import Path

from analysis.logs import START, header, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlx.analysis.dataframes import write_csv
from rlx.analysis.loading import load_runs
from rlx.analysis.options import PlotOptions, ReportOptions
from rlx.analysis.plot.chart import build_chart
from rlx.analysis.report.comparison import build_report
from rlx.analysis.report.formats import as_text
from rlx.analysis.text import strict_json
from rlx.errors import InputError
from rlx.monitor.columns import parse_csv_block
from rlx.monitor.lines import Layout, UnreadableLog
from rlx.monitor.reader import read_monitor
from rlx.monitor.writer import MonitorWriter


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


PIECES = [
    *'0123456789,,,..--e;"[]#{}\t \n\n\r\0é',
    "nan",
    "1e308",
    "r,l,t\n",
    "1.5,2,3.5",
    header(),
]
PIECES += ['{"r": 1, "l": 2, "t": 3}', "r,l,t,step\n", "t_start", "<cut>", "tensor(", ")", ",4\n"]
log_like = st.lists(st.sampled_from(PIECES), max_size=40).map("".join)
texts = st.one_of(
    st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff"), max_size=8),
    log_like.map(lambda text: text.translate(dict.fromkeys([0, 10, 13]))[:60]),
)
rewards = st.floats(allow_nan=False, allow_infinity=False).map(lambda value: round(value, 6))
times = st.floats(0, 1e7).map(lambda value: round(value, 6))
episodes = st.tuples(rewards, st.integers(1, 10**9), times, texts)


@contextlib.contextmanager
def scratch_log():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "0.0.monitor.csv"


def write_episodes(path, rows):
    with contextlib.closing(MonitorWriter(path, {"t_start": START, "rlx": 1}, ["note"])) as writer:
        for *core, note in rows:
            writer.write(*core, [note])


def read_back(path):
    try:
        sections = read_monitor(path).sections
    except UnreadableLog:
        return []
    found = [section.columns for section in sections if len(section.columns)]
    return [
        (*core, note.as_py() or "")
        for c in found
        for *core, note in zip(c.reward, c.length, c.seconds, c.extras["note"], strict=True)
    ]


@seeded(200)
@given(st.lists(episodes, max_size=8))
def test_whatever_the_writer_wrote_reads_back(rows):
    with scratch_log() as path:
        write_episodes(path, rows)
        assert read_back(path) == rows
        assert not read_monitor(path).damage


@seeded(12)
@given(st.lists(episodes, min_size=2, max_size=3))
def test_a_log_cut_at_any_byte_gives_its_whole_rows_and_no_other(rows):
    with scratch_log() as path:
        write_episodes(path, rows)
        whole = path.read_bytes()
        for size in range(len(whole)):
            write(path, whole[:size])
            assert read_back(path) == rows[: max(0, whole[:size].count(b"\n") - 2)]


@seeded(100)
@given(episodes, episodes, st.floats(0, 1))
def test_a_cut_row_stays_dropped_after_the_writer_appends(cut, later, share):
    with scratch_log() as path:
        write_episodes(path, [cut])
        whole = path.read_bytes()
        start = whole.rindex(b"\n", 0, -1) + 1
        write(path, whole[: start + int(share * (len(whole) - start - 1))])
        write_episodes(path, [later])
        assert read_back(path) == [later]


def test_an_sb3_log_cut_at_any_byte_invents_no_episode():
    rows = [(-123.456789, 150, 10.25, "[1, 2,\n 3, 4, 5, 6]"), (98.5, 27, 11.5, "True")] * 2
    text = io.StringIO()
    csv.writer(text).writerows([("r", "l", "t", "note"), *rows])
    whole = (header() + text.getvalue()).encode()
    with scratch_log() as path:
        for size in range(len(whole) + 1):
            found = [row[:3] for row in read_back(write(path, whole[:size]))]
            assert found == [row[:3] for row in rows[: len(found)]]
    assert len(found) == len(rows)


cells = st.lists(st.sampled_from([*'12.-+e" []', "nan", "0x1", "1.5"]), max_size=3).map("".join)


@seeded(400)
@given(st.integers(0, 3), cells, st.sampled_from(".,"))
def test_the_block_parser_never_disagrees_with_the_line_parser(column, cell, mark):
    layout = Layout(";", ("r", "l", "t", "note"), mark)
    line = ";".join(cell.replace(".", mark) if i == column else "3" for i in range(4))
    if (block := parse_csv_block(f"{line}\n".encode(), layout)) is not None:
        assert (*block.reward, *block.length, *block.seconds) == layout.parse(line)[:3]


@seeded(300)
@given(st.one_of(st.binary(max_size=200), log_like.map(str.encode)), st.booleans())
def test_arbitrary_bytes_never_give_a_traceback(content, after_a_row):
    with scratch_log() as path, contextlib.suppress(InputError):
        write(path, b"r,l,t,step\n1,2,3,4\n" * after_a_row + content)
        runs = load_runs([path])
        build_chart(runs, PlotOptions())
        write_csv(runs, PlotOptions(), io.BytesIO())
        report = build_report(runs, ReportOptions(target=1))
        assert as_text(report) and strict_json(report)
