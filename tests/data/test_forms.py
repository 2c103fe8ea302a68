"""Every way to save a table gives the records of a clean file."""

import csv
import datetime
import gzip
import io
import json
import os
import threading

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refine_core import InputError
from refine_core.config.job import Source
from refine_core.data.formats import text
from refine_core.data.layouts.problems import read_problem
from refine_core.data.remarks import keeping_remarks
from refine_core.data.sources import load_eval, load_training

PAIRS = [
    ('Zoë’s "two"\npens, or £3; how many?', "007"),
    ("Half?", "1/2"),
    ("Sodium?", "NA"),
    ("A thousand?", "1e3"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("question", "answer"), rows=PAIRS, end="\n", **how):
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator=end, **how).writerows(
        [header, *rows]
    )
    return out.getvalue()


def workbook(*rows, formats=(), **sheets):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, pattern in dict(formats).items():
        book.active[cell].number_format = pattern
    for title, own in sheets.items():
        sheet = book.create_sheet(title, 0)
        for row in own:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def parquet(rows=ROWS):
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO(), row_group_size=3)
    return out.getvalue()


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    found = load_eval([Source(path=str(path), **options)], read_problem, 0, None)
    assert [problem.id for problem in found] == [*range(1, len(found) + 1)]
    return [(problem.question, problem.gold) for problem in found]


FORMS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "indented objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "empty rows.jsonl": LINES.replace("}\n", '}\r\n \r\n{}\n{"question": null}\n'),
    "joined with marks.jsonl": LINES.replace("{", "\ufeff{"),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "bars.txt": table("|"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "excel's hint.csv": "sep=;\n" + table(";"),
    "unicode text.txt": table("\t", end="\r\n").encode("utf-16"),
    "utf-16 with no mark.csv": table().encode("utf-16-le"),
    "utf-16-be.jsonl": LINES.encode("utf-16-be"),
    "marked.csv": table().encode("utf-8-sig"),
    "windows.csv": table(";", end="\r\n").encode("cp1252"),
    "windows.jsonl": LINES.encode("cp1252"),
    "old mac.csv": table().replace("\n", "\r"),
    "doubled returns.csv": table(end="\r\r\n"),
    "empty rows.csv": "\n,\n" + table(end="\n\n,\n  \n"),
    "title.csv": 'Maths, autumn term; "v2"\n\n' + table(),
    "padded title.csv": "Problem;\nExported;2026-03-01\n;\n" + table(";"),
    "title in brackets.csv": '[Draft]\n"Best" of all\n' + table(),
    "one known word as title.csv": "Question\n" + table(),
    "header.csv": table(header=(" PROBLEM ", "Final Answer\u00a0")),
    "prompt and gold.csv": table(header=("Prompt", "gold")),
    "bare solutions.csv": table(header=("problem", "solution")),
    "index.csv": table(header=("", "question", "answer"), rows=[(0, *p) for p in PAIRS]),
    "trailing separators.csv": table(end=",,\n"),
    "a total.csv": table(rows=[*PAIRS, ("Total:", "1,007.5")]),
    "a numbered total.csv": table(
        header=("no", "question", "answer"), rows=[(1, *p) for p in [*PAIRS, ("Total points", 5)]]
    ),
    "a total.xlsx": workbook(("question", "answer"), *PAIRS, ("Grand total", 7.5), ("Mean", 2)),
    "a separator after each row.csv": "question,answer,notes\n"
    + table(header=(), end=",,\n").partition("\n")[2],
    "two files joined.csv": table(rows=PAIRS[:2]) + "\ufeff" + table(rows=PAIRS[2:]),
    "packed.csv.gz": gzip.compress(table().encode()),
    "packed.jsonl.gz": gzip.compress(LINES.encode("utf-16")),
    "book.xlsx": workbook(("Question", "Answer"), *PAIRS),
    "book with a title.xlsx": workbook(
        ["Quiz"], [], (None, "question", "answer"), *[(None, *p) for p in PAIRS]
    ),
    "book with notes.xlsx": workbook(("question", "answer"), *PAIRS, Notes=[["Read me"]]),
    "book named wrongly.csv": workbook(("question", "answer"), *PAIRS),
    "rows.parquet": parquet(),
    "rows.parquet.gz": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_records(tmp_path, name):
    assert read(tmp_path / name, FORMS[name]) == PAIRS


@pytest.mark.parametrize("name", ["commas.csv", "book.xlsx", "packed.jsonl.gz"])
def test_a_pipe(tmp_path, name):
    os.mkfifo(pipe := tmp_path / "pipe")
    content = FORMS[name].encode() if isinstance(FORMS[name], str) else FORMS[name]
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    assert read(pipe) == PAIRS


CELLS = st.text(
    st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;|'), max_size=12
)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from([",", ";", "\t", "|", "lines", "array"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([64, 2**20]),
)
def test_any_text_comes_back_wherever_the_pieces_are_cut(
    tmp_path_factory, cells, form, end, encoding, piece
):
    pairs = [(f"Q{question}?", f"x{answer}y") for question, answer in cells]
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    content = {
        "lines": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "array": json.dumps(rows, indent=1),
    }.get(form) or table(form, rows=pairs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_PIECE", piece)
        path = tmp_path_factory.mktemp("forms") / "a.txt"
        assert read(path, content.replace("\n", end).encode(encoding)) == pairs


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "Não há ação: 3 × 4 ÷ 2 = ½ €?"),
        ("cp1250", "Ile jabłek zostało, jeśli Paweł zjadł pięć jabłek?"),
        ("cp1251", "Сколько яблок осталось у Маши?"),
        ("cp1255", "כמה תפוחים נשארו בסל"),
        ("cp1253", "Πόσα μήλα έμειναν στο καλάθι;"),
        ("cp936", "小明有五个苹果，他吃了两个，请问他现在还剩下多少个苹果？"),
        ("cp949", "철수는 사과 다섯 개를 가지고 있었는데 두 개를 먹었습니다. 몇 개가 남았습니까?"),
    ],
)
def test_a_code_page_is_found_and_named(tmp_path, encoding, question):
    with keeping_remarks() as said:
        pairs = [(question, str(n)) for n in range(8)]
        assert read(tmp_path / "a.csv", table(rows=pairs).encode(encoding)) == pairs
    assert question[:8] in said[0]
    assert "--encoding" in said[0]


def test_a_named_encoding_is_used_without_a_guess(tmp_path):
    content = table(rows=[(question := "Cik ābolu palika grozā?", 4)]).encode("cp1257")
    with keeping_remarks() as said:
        assert read(tmp_path / "a.csv", content, encoding="cp1257") == [(question, "4")]
        marked = table(quoting=csv.QUOTE_ALL).encode("utf-8-sig")
        assert read(tmp_path / "a.csv", marked, encoding="utf-8") == PAIRS
    assert not said


def test_the_first_accent_may_come_late(tmp_path):
    pairs = [("Plain?", "1")] * 150_000 + [("Zoë?", "2")]
    assert read(tmp_path / "a.csv", table(rows=pairs).encode("cp1252"))[-1] == pairs[-1]


def test_a_byte_that_the_encoding_lacks_is_named_by_its_line(tmp_path):
    with pytest.raises(InputError, match="line 52: not UTF-8"):
        read(tmp_path / "a.csv", table(rows=[("还剩多少？", 1)] * 50).encode() + b"caf\xe9,1\n")
    with pytest.raises(InputError, match="line 7: not UTF-8"):
        read(tmp_path / "a.csv", table().encode() + b"caf\xe9,1\n", encoding="utf-8")


@pytest.mark.parametrize(
    ("typed", "with_comma"),
    [
        ("1,250", "1.250"),
        ("1.250", "1250"),
        ("-1.234,5", "-1234.5"),
        ("12,5 %", "12.5 %"),
        ("2,5 kg", "2.5 kg"),
        ("1,5E+03", "1.5E+03"),
    ],
)
def test_a_number_in_a_semicolon_file_is_settled_by_its_option(tmp_path, typed, with_comma):
    content = table(";", rows=[("q", typed), ("r", "0.5"), ("s", "1, 2")])
    with pytest.raises(InputError, match=r"line 2, field 'answer'.*--decimal comma"):
        read(tmp_path / "a.csv", content)
    with pytest.raises(InputError, match="could be a decimal"):
        read(tmp_path / "a.csv", skip_bad_rows=True)
    assert [gold for _, gold in read(tmp_path / "a.csv", decimal="point")] == [typed, "0.5", "1, 2"]
    assert [g for _, g in read(tmp_path / "a.csv", decimal="comma")] == [with_comma, "0.5", "1, 2"]


def test_two_columns_that_could_be_the_answer(tmp_path):
    content = "question,gold,answer\nq,4,4\nr,,5\ns,6,7\n"
    with pytest.raises(InputError, match=r"line 4: 'gold' and 'answer'.*--column gold=gold"):
        read(tmp_path / "a.csv", content)
    assert read(tmp_path / "a.csv", columns={"gold": "answer"})[-1] == ("s", "7")


def test_a_workbooks_numbers_are_as_they_were_typed(tmp_path):
    values = [12, 12.0, 0.1 + 0.2, 7, 0.5, 0.5, 1234.5678, True, 1e-7]
    formats = {"B5": "000", "B6": "0%", "B7": "# ?/?", "B8": '#,##0.0 "%"'}
    content = workbook(("question", "answer"), *[("q", x) for x in values], formats=formats)
    golds = ["12", "12", "0.3", "007", "50%", "1/2", "1234.5678", "TRUE", "1e-07"]
    assert [gold for _, gold in read(tmp_path / "a.xlsx", content)] == golds


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime.date(2026, 1, 2), "holds a date .* Format the column as text"),
        ("#DIV/0!", "holds the error #DIV/0!"),
        ("=1+1", "is empty"),
    ],
)
def test_a_cell_that_a_spreadsheet_spoilt(tmp_path, value, message):
    content = workbook(("question", "answer", "added"), ("q", 1, value), ("r", value))
    with pytest.raises(InputError, match=rf"a.xlsx, row 3, field 'answer': {message}"):
        read(tmp_path / "a.xlsx", content)


def test_two_sheets_of_problems_are_settled_by_an_option(tmp_path):
    content = workbook(("question", "answer"), *PAIRS, Hard=[("question", "answer"), ("q", 1)])
    with pytest.raises(InputError, match=r"'Hard', 'Sheet' could each .* --sheet Hard"):
        read(tmp_path / "a.xlsx", content)
    assert read(tmp_path / "a.xlsx", sheet="Sheet") == PAIRS
    with pytest.raises(InputError, match="Did you mean 'Hard'"):
        read(tmp_path / "a.xlsx", sheet="hard")


def test_tabs_without_quoting(tmp_path):
    assert read(tmp_path / "a.tsv", 'question\tanswer\n"Six" is?\t6\n') == [('"Six" is?', "6")]


def test_what_is_left_out_of_a_table_is_said(tmp_path):
    with keeping_remarks() as said:
        read(tmp_path / "a.csv", "Quiz\nquestion,,answer\nq,check this,1\nquestion,,answer\nr,,2\n")
    assert [
        part in line for part, line in zip(["'Quiz'", "'check this'", "line 4"], said, strict=True)
    ] == [True] * 3


def test_a_folder_gives_all_its_files_or_those_of_the_split(tmp_path):
    (tmp_path / "README.txt").write_text("Not data.")
    (tmp_path / "a.csv").write_text(table(rows=PAIRS[:2]))
    (tmp_path / "b.parquet").write_bytes(parquet(ROWS[2:]))
    assert read(tmp_path) == PAIRS
    (tmp_path / "a.csv").rename(tmp_path / "train-00000.csv")
    with pytest.raises(InputError, match="no file for testing"):
        read(tmp_path)
    (tmp_path / "b.parquet").rename(tmp_path / "dev.parquet")
    with keeping_remarks() as said:
        assert read(tmp_path) == PAIRS[2:]
    assert "dev.parquet is read, and not train-00000.csv" in said[0]
    assert [p.gold for p in load_training(Source(path=str(tmp_path)), read_problem, 0)] == [
        "007",
        "1/2",
    ]


def test_a_data_set_saved_to_disk_or_named_as_on_the_hub(tmp_path, monkeypatch):
    parts = {
        "train": datasets.Dataset.from_list(ROWS[:1]),
        "test": datasets.Dataset.from_list(ROWS),
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == PAIRS
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, split: asked.append((*a, split)) or ROWS
    )
    for name in ("owner/set", "hf://datasets/owner/set", "owner/set:main:dev"):
        assert read(name) == PAIRS
    assert asked == [("owner/set", None, "test")] * 2 + [("owner/set", "main", "dev")]
    with pytest.raises(InputError, match="no such file"):
        read("owner/set.csv")


def test_bad_rows_are_named_or_else_skipped_and_counted(tmp_path):
    content = '{"question": "a", "gold": 1}\n{"question": "b",\n{"question": "c"}\n7\n'
    content += '{"question": "d", "gold": 2}'
    with pytest.raises(
        InputError, match=r"(?s)line 2: not valid JSON.*line 3: no gold.*line 4.*--skip-bad-rows"
    ):
        read(path := tmp_path / "a.jsonl", content)
    with keeping_remarks() as said:
        found = load_eval([Source(path=str(path), skip_bad_rows=True)], read_problem, 0, None)
    assert [(problem.id, problem.question) for problem in found] == [(1, "a"), (5, "d")]
    assert "3 of 5 rows are bad, and skipped" in said[0]


def test_an_unclosed_quote_is_never_skipped(tmp_path):
    with pytest.raises(InputError, match="line 3: broken quoting"):
        read(tmp_path / "a.csv", 'question,gold\na,1\n"b,2\nc,3\nd,4\n', skip_bad_rows=True)


def test_a_decimal_comma_among_tabs_gets_one_warning(tmp_path):
    with keeping_remarks() as said:
        read(tmp_path / "a.txt", table("\t", rows=[("q", "1,250"), ("r", "2,5"), ("s", "0,5")]))
    assert [line.partition(", line 3: the gold 2,5 ")[1] != "" for line in said] == [True]


def test_a_cell_that_slipped_under_no_name_is_a_bad_row(tmp_path):
    with pytest.raises(InputError, match="line 2: 4 cells under a header of 2"):
        read(tmp_path / "a.csv", "question,answer,,\nMetres in a km?,1,000,\n")


@pytest.mark.parametrize(
    "rows",
    [
        "Sum?,1,\nIf 3, what is twice that?,6,\nHalf?,2,\n",
        "Sum?,1,a\nMetres in a km?,1,000,\n",
        "Sum?,1\nIf 3, what is twice that?,6\n",
    ],
)
def test_a_row_is_never_shifted_into_an_empty_column(tmp_path, rows):
    with pytest.raises(InputError, match=r"line 3.*[Qq]uote cells"):
        read(tmp_path / "a.csv", f"question,answer,notes\n{rows}")


def test_rows_that_are_all_shifted_are_no_style_of_writing(tmp_path):
    with pytest.raises(InputError, match="line 2: 4 cells under a header of 3"):
        read(tmp_path / "a.csv", "question,answer,notes\nTake 3, double it,6,\nTake 1, add 1,2,\n")
    assert read(tmp_path / "a.csv", "question,answer\nq,1,\nr,2\n") == [("q", "1"), ("r", "2")]


@pytest.mark.parametrize("typed", ["(2)", "($1,250.50)", "2-", "(2.5%)"])
def test_an_accountants_negative_is_settled_by_an_option(tmp_path, typed):
    with pytest.raises(InputError, match=r"line 2, field 'answer'.*negative.*--decimal point"):
        read(tmp_path / "a.csv", table(rows=[("q", typed)]), skip_bad_rows=True)
    assert read(tmp_path / "a.csv", decimal="point") == [("q", typed)]


def test_what_only_looks_like_a_total_or_a_negative(tmp_path):
    pairs = [("Which? (1) oak (2) tin", "(2)"), ("Where?", "(2,5)"), ("Total", "a sum")]
    assert read(tmp_path / "a.csv", table(rows=pairs)) == pairs


@pytest.mark.parametrize(
    "content",
    [
        "Frage;Antwort;Typ\nq;5;text\ntext;;\n",
        workbook(("Frage", "Antwort", "Typ"), ("q", 5, "text"), Legende=[["Info"]]),
    ],
    ids=["csv", "xlsx"],
)
def test_a_known_word_among_the_data_is_no_header(tmp_path, content):
    with pytest.raises(InputError, match=r"no question among the columns ..Frage"):
        read(tmp_path / "a", content)


def test_a_file_is_of_one_split_only(tmp_path):
    for name in ("train_test_split/train.csv", "train_test_split/test.csv", "test/train_set.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(table(rows=[(name, 1)]))
    [trained] = load_training(Source(path=str(tmp_path)), read_problem, 0)
    assert (trained.question, len(read(tmp_path))) == ("train_test_split/train.csv", 2)


def test_single_precision_answers(tmp_path):
    rows = pa.table({"question": ["q"], "answer": pa.array([0.1], pa.float32())})
    pq.write_table(rows, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [("q", "0.1")]


def test_indented_rows_after_a_broken_one_are_kept(tmp_path):
    rows = ['  {"question": "q", "gold": 1}'] * 4
    (path := tmp_path / "a.jsonl").write_text("\n".join([rows[0], '  {"question" 1}', *rows]))
    assert len(load_eval([Source(path=str(path), skip_bad_rows=True)], read_problem, 0, None)) == 5


def test_a_context_is_put_before_the_question_unless_it_is_turned_off(tmp_path):
    with keeping_remarks() as said:
        assert read(tmp_path / "a.csv", "question,context,answer\nq,c,1") == [("c\nq", "1")]
    assert "--ignore-column context" in said[0]
    assert read(tmp_path / "a.csv", columns={"passage": ""}) == [("q", "1")]


def test_a_letter_as_the_answer_brings_its_choices_but_operands_do_not(tmp_path):
    assert read(tmp_path / "a.csv", "question,A,B,answer\nq,x,y,B\nSum?,1,2,3") == [
        ("q\n(A) x\n(B) y", "B"),
        ("Sum?", "3"),
    ]
