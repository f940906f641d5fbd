import json

import pytest

from ldai import DataError
from ldai.batch import Columns
from ldai.batch._data.export_format import escape_formula
from ldai.batch._data.labels import Label, LabelFile, compute_response_hash, select_labels

DATA = "id,input,output,stars\na,q,x,5\n=b,q,y,\n7,q,z,2\n"


def get_labels(rows):
    return [row.labels for row in rows]


def test_ratings_need_a_scale(export):
    with pytest.raises(DataError, match=r"'5' is not from 0 to 1.*--label-scale") as error:
        export("ratings_1_to_5.csv", Columns(label="overall"))
    assert "--positive" not in str(error.value)
    with pytest.raises(DataError, match=r"line 3: the label '4\.67' lies between two"):
        export("ratings_1_to_5.csv", Columns(label="overall", positive=["4", "5"]))
    rows = export("ratings_1_to_5.csv", Columns(label="overall", label_scale="1:5"))
    assert [row.label for row in rows] == pytest.approx([1, 0.9175, 0.8325, 0.75, 0.3325, 0])


@pytest.mark.parametrize(
    ("scale", "cells", "expected"),
    [
        ((1, 5), ["1", "good", "bad", '"4,0"', ""], [0, 1, 0, 0.75, None]),
        ("1:5", ["\uff15", "#DIV/0!"], [1, None]),
        ("6:1", ["1", "6"], [1, 0]),
        ("-2:2", ["-1", "+2"], [0.25, 1]),
        ("0:100", ["80%", "80"], [0.8, 0.8]),
    ],
)
def test_ratings_are_normalized_by_the_scale(read, scale, cells, expected):
    content = "input,output,ok\n" + "".join(f"q,a,{cell}\n" for cell in cells)
    assert [row.label for row in read(content, label="ok", label_scale=scale)] == expected


@pytest.mark.parametrize("scale", ["5", "1:1", "1:inf", "nan:1", "a:b", "1:2:3", "1:4"])
def test_invalid_scale_is_refused(read, scale):
    with pytest.raises(DataError, match=r"such as .*1:5"):
        read(DATA, label="stars", label_scale=scale)


def test_each_label_column_or_list_item_is_an_annotator(read):
    rows = read("input,output,ann,bo\nq,a,yes,no\nq,a,,yes\nq,a,,\n", label=["ann", "bo"])
    assert get_labels(rows) == [(1, 0), (None, 1), (None, None)]
    assert [(row.label, row.variables) for row in rows] == [(0.5, {}), (1, {}), (None, {})]

    votes = (["Yes", "No", "No"], ["Yes"])
    content = "\n".join(json.dumps({"input": "q", "output": "a", "votes": v}) for v in votes)
    assert get_labels(read(content, "d.jsonl", label="votes")) == [(1, 0, 0), (1, None, None)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.csv", "id,label\n7,bad\n=b,good\n"),
        ("l.csv", "\ufeffID;Note;Label\r\n7.0;;Bad\r\n'=b;fine;GOOD\r\na;;\r\n7;;bad\r\n"),
        ("l.csv", "verdict,id\nno,7\nyes,=b\n"),
        ("l.jsonl", '{"id": 7, "label": false}\n{"id": "=b", "label": 1}'),
    ],
)
def test_labels_file_is_joined_by_id(open_data, save, name, content):
    assert get_labels(open_data(DATA, labels=save(content, name))) == [(None,), (1,), (0,)]


def test_rows_without_id_are_joined_by_number(open_data, save):
    path = save("id,label\n2,bad\n9,good\n", "l.csv")
    data = open_data("input,output\nq,x\nq,y\n", labels=path)
    assert [row.label for row in data] == [None, 0]
    assert data.describe()[1] == "l.csv has labels for 1 row. No row has 1 of its ids, such as '9'."
    assert list(LabelFile(path).match([(1, None, None), (2, None, None), (2, None, None)])) == [2]


def test_each_file_and_each_name_is_an_annotator(open_data, save):
    marks = save("id,label\na,good\n", "marks.csv")
    team = save("id,annotator,label\na,Ann,bad\na,Bo,good\n7,bo,bad\n", "team.csv")
    data = open_data(DATA, columns=Columns(label="stars", positive=["5"]), labels=[marks, team])
    assert get_labels(data) == [(1, 1, 0, 1), (None,) * 4, (0, None, None, 0)]

    wide = save("id,ann,bo\na,5,3\n", "wide.csv")
    data = open_data(DATA, columns=Columns(label=["ann", "bo"], label_scale="1:5"), labels=wide)
    assert get_labels(data)[0] == (1, 0.5)


@pytest.mark.parametrize(
    ("data", "content", "message"),
    [
        (DATA, "id,label\nx,good\n", "no row has any id of .*, such as 'x'"),
        (DATA, "id,label\na,good\na,bad\n", "line 3: the id 'a' has two different labels"),
        (DATA, "id,label\n,good\n", "line 2: this label has no id"),
        (DATA, "id,label\n", "has no labels"),
        (DATA, "id,ann,bo\na,1,1\n", r"name the column of labels with --label; it has \['ann'"),
        (DATA, "key,label\na,good\n", "no header with the column 'id'"),
        (DATA + "a,q,w,1\n", "id,label\na,good\n", "both row 1 and row 4"),
    ],
)
def test_mismatched_labels_file_is_refused(open_data, save, data, content, message):
    with pytest.raises(DataError, match=message):
        open_data(data, labels=save(content, "l.csv"))


@pytest.mark.parametrize("id", ["'a", "=a", "\uff1da", "-7.0", "@", "007"])
def test_id_escaped_for_a_spreadsheet_still_matches(save, id):
    path = save(f'id,label\n"{escape_formula(id)}",good\n', "l.csv")
    assert list(LabelFile(path).match([(1, "7", None), (2, id, None)])) == [2]


def test_labels_file_gives_judge_annotator_and_note(open_data, save):
    lines = "id,judge,label,annotator,note\na,tone,bad,Ann,'=rude\na,accuracy,good,Ann,\n"
    [row, *_] = open_data(DATA, labels=save(lines, "l.csv"))
    assert [(x.judge, x.value, x.annotator, x.note) for x in row.annotations] == [
        ("tone", 0, "Ann", "=rude"),
        ("accuracy", 1, "Ann", None),
    ]


def test_label_of_another_response_is_rejected_and_counted(open_data, save):
    hashes = [compute_response_hash(output) for output in (" x\r\n", "an older reply")]
    path = save("id,label,response_hash\na,good,{}\n7,bad,{}\n".format(*hashes), "l.csv")
    data = open_data(DATA, labels=path)
    assert [row.label for row in data] == [1, None, None]
    assert "Rejected 1 of its labels" in data.describe()[-1]


@pytest.mark.parametrize("typed_key", ["Tone of voice", "tone_of_voice.", "\uff54one-of-voice"])
def test_judge_key_matches_as_typed(typed_key):
    [label] = select_labels([Label(1.0, judge=typed_key)], "tone-of-voice", ["tone-of-voice"])
    assert label.judge == "tone-of-voice"
