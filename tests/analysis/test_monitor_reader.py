"""The reader keeps every whole row of a log that was saved again or damaged, and names the rest."""

import codecs
import gzip
import os

import pytest
from analysis.logs import START, header, write

from rlx.monitor.lines import Fault, Layout, UnreadableLog
from rlx.monitor.reader import MAX_FILE_BYTES, MAX_LINE_BYTES, read_monitor
from rlx.monitor.writer import MonitorWriter

TOP = header() + "r,l,t\n"
BODY = "-1234.5,1000,0.25\n17.125,2034,1.5\n3.0,7,2.75\n"
ROWS = [(-1234.5, 1000, 0.25), (17.125, 2034, 1.5), (3.0, 7, 2.75)]
SHEET_HEADER = f'"#{{""t_start"": {START}";" ""env_id"": ""Reacher-v5""}}";\n'


@pytest.fixture
def read(tmp_path):
    return lambda content: read_monitor(write(tmp_path / "0.monitor.csv", content))


def rows_of(log):
    found = [section.columns for section in log.sections]
    return [row for c in found for row in zip(c.reward, c.length, c.seconds, strict=True)]


def faults_of(log):
    return {damage.fault: damage.first_lines for damage in log.damage}


SAME_AS_CLEAN = {
    "sb3": header() + ("r,l,t\n" + BODY).replace("\n", "\r\n"),
    "baselines on windows": "# " + (TOP[1:] + BODY).replace("\n", "\r\r\n"),
    "old mac": (TOP + BODY).replace("\n", "\r"),
    "no last line end": TOP + BODY.rstrip(),
    "bom": "\ufeff" + TOP + BODY,
    "utf-16": (TOP + BODY).encode("utf-16"),
    "utf-16 big endian": codecs.BOM_UTF16_BE + (TOP + BODY).encode("utf-16-be"),
    "utf-16 unmarked": (TOP + BODY).encode("utf-16-le"),
    "utf-16 unmarked big endian": (TOP + BODY).encode("utf-16-be"),
    "utf-32": (TOP + BODY).encode("utf-32"),
    "windows-1252 title": ("Résultats\n" + TOP + BODY).encode("cp1252"),
    "decimal commas": SHEET_HEADER + "r;l;t\n" + BODY.replace(",", ";").replace(".", ","),
    "german thousands": SHEET_HEADER + "r;l;t\n-1.234,5;1.000;0,25\n17,125;2.034;1,5\n3;7;2,75\n",
    "english thousands": TOP + '"-1,234.5","1,000",0.25\n17.125,"2,034",1.5\n3,7,2.75\n',
    "tabs": header() + ("r,l,t\n" + BODY).replace(",", "\t"),
    "quoted capitals": header() + '"R","L","T"\n' + BODY,
    "column order": header() + "t,r,l\n" + "".join(f"{t},{r},{n}\n" for r, n, t in ROWS),
    "blank rows": TOP + "\n,,\n" + BODY.replace("\n", "\n\n"),
    "title": "sep=,\nMy experiment,,\n\n" + TOP + BODY,
    "padding": header() + ("r, l, t\n" + BODY).replace("\n", ",,\n"),
    "comment": TOP + BODY + "# stopped here\n",
    "json lines": TOP[1:].splitlines(True)[0]
    + "".join(f'{{"r": {r}, "l": {n}, "t": {t}}}\n' for r, n, t in ROWS),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_other_forms_read_like_the_clean_file(read, form):
    log = read(SAME_AS_CLEAN[form])
    assert rows_of(log) == ROWS
    assert not log.damage
    assert [(s.header.t_start, s.header.env_id) for s in log.sections] == [(START, "Reacher-v5")]


@pytest.mark.parametrize("top", ["", "r,l,t\n", header()])
def test_header_and_column_line_may_be_missing(read, top):
    log = read(top + BODY)
    assert (rows_of(log), log.damage) == (ROWS, [])


@pytest.mark.parametrize(
    "printed",
    [
        "[-1.5]",
        "[[-1.5 ]]",
        '"(-1.5,)"',
        "np.float32(-1.5)",
        "tensor(-1.5000)",
        "\"tensor([-1.5], device='cuda:0', grad_fn=<AddBackward0>)\"",
        '"Array(-1.5, dtype=float32)"',
        '"tf.Tensor(-1.5, shape=(), dtype=float32)"',
        "-1.5e+00",
        "\u22121.5",
    ],
)
def test_rewards_as_libraries_print_them(read, printed):
    alone = read(TOP + f"{printed},5,0.5\n" * 2)
    mixed = read(TOP + f"-1.5,5,0.5\n{printed},5,0.5\n")
    assert rows_of(alone) == rows_of(mixed) == [(-1.5, 5, 0.5)] * 2


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("-1-97.31,50,1.10-88.40,50,1.09", Fault.GLUED),
        ("41.730.1,50,1.0", Fault.GLUED),
        ("41.7,530.1,50", Fault.GLUED),
        ("-41.77,5", Fault.TORN),
        ("1.5,50,1.0<cut>", Fault.TORN),
        (",50,1.0", Fault.MISSING),
        ("nan,50,1.0", Fault.NOT_FINITE),
        ("-inf,50,1.0", Fault.NOT_FINITE),
        ("1e999,50,1.0", Fault.NOT_FINITE),
        ("[1. 2.],50,1.0", Fault.NOT_A_NUMBER),
        ("#REF!,50,1.0", Fault.NOT_A_NUMBER),
        ("1_0,50,1.0", Fault.NOT_A_NUMBER),
        ("-45,96,50,0,11", Fault.SPLIT_NUMBERS),
    ],
)
def test_a_bad_row_is_dropped_and_named(read, line, fault):
    log = read(TOP + BODY + line + "\n" + BODY)
    assert rows_of(log) == ROWS * 2
    assert faults_of(log) == {fault: [6]}


def test_a_bad_first_row_of_a_file_with_no_header_is_not_taken_for_a_title(read):
    log = read("nan,5,0.1\n" + BODY)
    assert (rows_of(log), faults_of(log)) == (ROWS, {Fault.NOT_FINITE: [1]})


def test_damaged_json_lines_keep_their_whole_rows(read):
    row = '{"r": 1.5, "l": 2, "t": 3}'
    bad = [row[:-3] + row, row.replace("1.5", "NaN"), row.replace("1.5", "null")]
    log = read("\n".join([*[row] * 300, *bad, *[row] * 300, row[:-1]]))
    assert rows_of(log) == [(1.5, 2, 3)] * 600
    assert list(faults_of(log).items()) == [
        (Fault.GLUED, [301]),
        (Fault.NOT_FINITE, [302]),
        (Fault.MISSING, [303]),
        (Fault.TORN, [604]),
    ]


def test_a_comma_that_may_mark_decimals_or_thousands_is_not_guessed(read):
    log = read("r;l;t\n1,234;5;1\n7;5;2\n")
    assert (rows_of(log), faults_of(log)) == ([(7, 5, 2)], {Fault.AMBIGUOUS: [2]})


def test_a_point_that_may_mark_thousands_is_not_guessed_between_semicolons(read):
    log = read("r;l;t\n3.200;5;1\n7;1.000;2\n7;5;3\n")
    assert (rows_of(log), faults_of(log)) == ([(7, 5, 3)], {Fault.AMBIGUOUS: [2, 3]})


@pytest.mark.parametrize("reward", ["-8.5", "8", "[8.5]", "8e-05"])
@pytest.mark.parametrize("extra", ["", ",won"])
def test_a_row_glued_to_the_column_names_costs_only_that_row(read, reward, extra):
    rows = f"{reward},9,0.125\n{BODY}".replace("\n", ",1\n" if extra else "\n")
    log = read(f"{header()}r,l,t{extra}{rows}")
    assert (rows_of(log), faults_of(log)) == (ROWS, {Fault.ON_COLUMN_LINE: [2]})
    assert list(log.sections[0].columns.extras) == (["won"] if extra else [])


@pytest.mark.parametrize("names", ["r,l,t\n", ""])
def test_a_line_glued_to_the_header_is_read(read, names):
    log = read(header().rstrip() + names + BODY)
    assert (rows_of(log), log.damage) == (ROWS, [])


def test_columns_may_be_named_by_numbers(read):
    log = read("r,l,t,goal1,0,1\n" + BODY.replace("\n", ",4,5,6\n"))
    assert (rows_of(log), log.damage) == (ROWS, [])
    assert list(log.sections[0].columns.extras) == ["goal1", "0", "1"]


def test_the_row_after_a_truncation_is_whole_but_the_one_before_is_not(read):
    log = read(TOP + "9.5,50,0.1" + "\0" * (2 * MAX_LINE_BYTES) + BODY)
    assert (rows_of(log), faults_of(log)) == (ROWS, {Fault.HOLE: [3]})


def test_the_rest_of_a_row_after_a_lost_disk_block_is_no_episode(read):
    assert rows_of(read(TOP.ljust(8192, "\0") + "4.5,50,0.1\n" + BODY)) == ROWS


def test_joined_logs_keep_their_own_headers_and_columns(read):
    second = "\ufeff" + header(START + 9) + "t,l,r\n0.5,6,7.5\n"
    log = read(TOP + BODY.rstrip() + second)
    assert rows_of(log) == [*ROWS, (7.5, 6, 0.5)]
    assert [section.header.t_start for section in log.sections] == [START, START + 9]


def test_rows_appended_with_more_columns_are_kept(read):
    log = read(TOP + BODY + BODY.replace("\n", ",True\n"))
    assert (rows_of(log), log.damage) == (ROWS * 2, [])


def test_quoted_extras_may_span_lines(read):
    array = '"array([1, 2,\n   4, 5, 6,\n   7])"'
    log = read(f"r,l,t,goal\n1,2,3,{array}\nnan,1,1,x\n2,2,4,{array}\n3,2,5,{array[:-4]}")
    assert rows_of(log) == [(1, 2, 3), (2, 2, 4)]
    assert log.sections[0].columns.extras["goal"].to_pylist() == [array.strip('"')] * 2
    assert faults_of(log)[Fault.NOT_FINITE] == [5]


def test_a_row_torn_inside_quotes_swallows_no_later_row(read):
    log = read('r,l,t,goal\n1,2,3,"[1, \n2,2,4,x\n3,2,5,"[1, 2]"\n')
    assert (rows_of(log), faults_of(log)) == ([(2, 2, 4), (3, 2, 5)], {Fault.TORN: [2]})


def test_the_unfinished_row_of_an_rlx_log_is_damage_only_once_its_writer_is_gone(tmp_path):
    path = tmp_path / "0.0.monitor.csv"
    writer = MonitorWriter(path, {"t_start": START, "rlx": 1}, ["step"])
    writer.write(1.0, 2, 3.0, [4])
    with open(path, "a") as file:
        file.write("5.0,6,7.0,8")
    live = read_monitor(path)
    writer.close()
    dead = read_monitor(path)
    assert rows_of(live) == rows_of(dead) == [(1, 2, 3)]
    assert (faults_of(live), faults_of(dead)) == ({}, {Fault.TORN: [4]})


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("time,cpu,mem\n1,12.5,300\n2,14,310\n", "not a Monitor log"),
        ('{\n  "alerts": []\n}\n', "not a Monitor log"),
        (gzip.compress(BODY.encode()), "gunzip"),
        (bytes(range(256)) * 5000, "not text"),
        (b"PK\x03\x04", "save it as CSV"),
        ("1" * (MAX_LINE_BYTES + 1), "limit of 1 MiB"),
        (TOP + BODY + "1" * (MAX_LINE_BYTES + 1) + "\n", "limit of 1 MiB"),
    ],
    ids=["table", "json", "gzip", "binary", "workbook", "one long line", "a later long line"],
)
def test_an_unusable_file_is_refused_with_the_reason(read, content, reason):
    with pytest.raises(UnreadableLog, match=reason):
        read(content)


def test_a_huge_file_and_a_pipe_are_refused_unread(tmp_path):
    os.truncate(write(tmp_path / "huge", TOP), MAX_FILE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UnreadableLog, match="limit of 1 GiB"):
        read_monitor(tmp_path / "huge")
    with pytest.raises(UnreadableLog, match="not a regular file"):
        read_monitor(tmp_path / "pipe")


@pytest.mark.parametrize("reward", ["{}.5", "[{}.5]", '"{},5"'])
def test_only_the_rows_near_a_bad_one_are_parsed_one_by_one(read, monkeypatch, reward):
    parsed = []
    parse = Layout.parse
    monkeypatch.setattr(Layout, "parse", lambda *call: parsed.append(call) or parse(*call))
    lines = [f"{reward.format(i)},5,{i}\n" for i in range(100_000)]
    lines[70_000] = "oops\n"
    log = read(TOP + "".join(lines))
    assert list(log.sections[0].columns.reward) == [i + 0.5 for i in range(100_000) if i != 70_000]
    assert faults_of(log) == {Fault.TORN: [70_003]}
    assert len(parsed) < 500
