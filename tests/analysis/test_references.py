"""A user's `reference=` file, as people and spreadsheets save it."""

import pytest

from rlx.analysis.report.references import read_references
from rlx.errors import InputError

SAME_AS_CLEAN = {
    "clean": "Ant-v5,-2.25,3200\nSwimmer-v5,0.125,360",
    "german thousands": "env;low;high\nAnt-v5;-2,25;3.200\nSwimmer-v5;0,125;360",
    "french thousands": "Ant-v5;-2,25;3\u00a0200\nSwimmer-v5;0,125;360",
    "english thousands": 'Ant-v5,-2.25,"3,200"\nSwimmer-v5,0.125,360',
    "quoted decimal commas": 'Ant-v5,"-2,25",3.200\nSwimmer-v5,"0,125",360',
    "column order": "High,Low,Env\n3200,-2.25,Ant-v5\n360,0.125,Swimmer-v5",
    "more columns": "game,random,dqn,human,note\nAnt-v5,-2.25,9,3200,a;b\nSwimmer-v5,0.125,,360",
    "title": "sep=;\nScores, 2024;;\n\nenv;min;max\nAnt-v5;-2,25;3200\n;;\nSwimmer-v5;0,125;360",
    "title without header": "Our scores; do not edit\nAnt-v5,-2.25,3200\nSwimmer-v5,0.125,360",
    "comment": "# a; b\tc\nAnt-v5,-2.25,3200\nSwimmer-v5,0.125,360",
}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "scales.csv").write_text(text, "utf-8")
        return read_references(tmp_path / "scales.csv")

    return read


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_other_forms_read_like_the_clean_file(read, form):
    assert read(SAME_AS_CLEAN[form]) == {"Ant-v5": (-2.25, 3200), "Swimmer-v5": (0.125, 360)}


def test_a_point_between_commas_marks_decimals(read):
    assert read("Ant-v5,1,3.200") == {"Ant-v5": (1, 3.2)}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Ant-v5;1;3.200", "line 1: the point in 3.200 may mark thousands or decimals"),
        ("Ant-v5\t1\t3.200", "the point in 3.200 may mark"),
        ("Ant-v5;1,5;3.200\nSwimmer-v5;0.5;9", "the point in 3.200 may mark"),
        ("env,low,high\nAnt-v5,0,3,200", "line 2: it has 4 cells"),
        ("env,low,high,note\nAnt-v5,,5,7", "line 2: a score is missing"),
        ("Pong,n/a,21\nAnt-v5,0,1", "line 1: n/a is no number"),
        ("env,low,high\n", "has no scores"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(read, text, said):
    with pytest.raises(InputError, match=said):
        read(text)
