import multiprocessing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safegym.errors import DataError, LimitError, SafeGymError
from safegym.storage.tables import csv_cells
from safegym.storage.tables import table as tables
from safegym.storage.tables.table import read_table, write_table

CLEAN = "state,next state,cost\nhome,lake,0.5\nlake,home,-1234.25\n"
FORMS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": "# state next_state cost\nhome  lake 0.5\nlake  home -1234.25\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'state,next state,cost\nhome,lake,"0,5"\nlake,home,"-1234,25"\n',
    "thousands commas": CLEAN.replace("-1234.25", '"-1,234.25"'),
    "thousands points": "state;next state;cost\nhome;lake;0,5\nlake;home;-1.234,25\n",
    "thousands spaces": "state;next state;cost\nhome;lake;0,5\nlake;home;-1\u202f234,25\n",
    "header case": CLEAN.replace("state,next state,cost", " STATE ,Next_State,Cost "),
    "padding": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "empty column": CLEAN.replace("\n", ",\n"),
    "title": "Cost of each state; draft 2,,\nExported by,Ana\nRows,2\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "group names": "from,to,\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}# checked\n```\n",
    "minus sign": CLEAN.replace("-", "−"),
    "accountants": CLEAN.replace("-1234.25", "(1234.25)").replace("0.5", "50%"),
    "fraction": CLEAN.replace("0.5", "1/2").replace("-1234.25", "-1.23425E+3"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table(tmp_path / "t.csv", **options)

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("expected", [(), ("state", "next_state", "cost")])
def test_files_as_users_save_them(read, form, expected):
    table = read(FORMS[form], expected=expected)
    assert table.text(table.require("state")) == ["home", "lake"]
    assert table.text(table.require("successor", "next_state")) == ["lake", "home"]
    assert table.numbers(table.require("cost")).tolist() == [0.5, -1234.25]


def test_lines_count_titles_and_empty_rows(read):
    assert read("Title\r\n\r\na,b\r\n1,2\r\n\r\n3,4\r\n").lines.tolist() == [4, 6]
    assert read('a,b\n"two\nlines",2\n3,4\n').lines.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1;1,234\n", r"line 2, column 'b': '1,234' may have a decimal mark or a thousands mark"),
        ("a;b\n1;1.000\n", r"'1.000' may have"),
        ("a,b\n1,2\n3,n/a\n", r"line 3, column 'b': 'n/a' is not a number"),
        ("a,b\n1,1_0\n", "is not a number"),
        ("a,b\n1,10²\n", "is not a number"),
        ("a,b\n1,1.234.567\n", "is not a number"),
        ("a,b\n1,1e\n", "is not a number"),
        ("a,b\n1,\n", "line 2, column 'b': the cell is empty"),
        ("a,b\n1,nan\n", "is NaN"),
        ("a,b\n1,1e999\n", "is not finite"),
        ("a,b\n1,2\n0,5,1\n", "line 3: '0,5,1' has 3 cells, but the header has 2"),
        ("a,b,\n1,2,\n0,5,1\n", "line 3: '0,5,1' has 3 cells, but the header has 2"),
        ("a,b\n1,2\n3", "line 3: '3' has 1 cells"),
        ('a,b\n1,"2\n3,4\n', "line 2: a quote"),
        ("b,b\n1,2\n", "both named 'b'"),
        ("a,c\n1,2\n", "no column 'b'.*'a', 'c'"),
        ("1,2\n3,4\n", "no header"),
        ("1,2\n3,4\n" * 2 + "a,b\n5,6\n", "no header"),
        ("a,b\n", "a header and no rows"),
        ("\n \n", "is empty"),
        ("a,b\né,1\n".encode("latin-1"), "line 2: this is not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_errors_name_line_value_and_fix(read, text, message):
    with pytest.raises(DataError, match=message):
        table = read(text)
        table.numbers(table.require("b"))


def test_other_cells_or_an_option_settle_the_decimal_mark(read):
    assert read("a;b\n0,5;1,234\n").numbers(1) == 1.234
    assert read("a;b\n0.5;1,234\n").numbers(1) == 1234
    assert read("a;b\n1;1,234\n", decimal=",").numbers(1) == 1.234
    assert read("a;b\n0.5;1,234\n0.5;0,5\n").numbers(1).tolist() == [1.234, 0.5]


def test_a_header_as_wide_as_an_image(read):
    table = read(",".join(f"pixel{i}" for i in range(20_000)) + "\n" + ",".join(["7"] * 20_000))
    assert table.numbers(table.require("pixel19999")) == 7


def test_flags_blanks_and_nans(read):
    values = read("a,b\n1,TRUE\n1,false\n1,\n1,-inf\n").numbers(1, blank=7, finite=False)
    assert values.tolist() == [1, 0, 7, -np.inf]


def test_names_that_differ_only_in_case_stay_apart(read):
    table = read("V,v\n1,2\n")
    assert (table.find("V"), table.find("v")) == (0, 1)


def test_a_large_table_rounds_as_python_does(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=5000) * 10.0 ** rng.integers(-300, 300, 5000)
    cells = [form % value for form in ("%.17g", "%.18e", "%.25g", "%.5g") for value in values]
    cells += [str(2**53 + odd) for odd in range(1, 99, 2)]  # exactly between two floats
    cells += [str(digits) + f"e{digits % 41 - 20}" for digits in rng.integers(0, 2**63, 5000)]
    cells += ["-0.0", "5e-324", "9999999999999999999", "18446744073709551617", ".5", "5.", "+1E+02"]
    (tmp_path / "t.csv").write_text("a\n" + "\n".join(cells))
    table = read_table(tmp_path / "t.csv")
    assert table.numbers(0).tobytes() == np.array([float(cell) for cell in cells]).tobytes()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_reads_a_table_after_its_parent_has(tmp_path):
    rows = "home;0,5;true;\nlake;-1234,25;false;2\n" * 3000  # several batches
    (tmp_path / "commas.csv").write_text("state;cost;done;bonus\n" + rows)
    (tmp_path / "points.csv").write_text("state;cost;done;bonus\n" + rows.replace(",", "."))

    def check():
        for name in "commas.csv", "points.csv":
            table = read_table(tmp_path / name)
            assert table.text(0) == ["home", "lake"] * 3000
            assert table.numbers(1).tolist() == [0.5, -1234.25] * 3000
            assert table.numbers(2).tolist() == [1, 0] * 3000
            assert table.numbers(3, blank=-1).tolist() == [-1, 2] * 3000

    check()
    worker = multiprocessing.get_context("fork").Process(target=check)
    worker.start()
    worker.join(30)
    worker.kill()
    assert worker.exitcode == 0


def outcome(path):
    try:
        table = read_table(path, expected=["a"])
    except SafeGymError:
        return None
    found = [table.lines.tolist()]
    for column in range(2):
        try:
            found += [table.text(column), repr(table.numbers(column, blank=-1, finite=False).tolist())]
        except SafeGymError as error:
            found.append(str(error))
    return found


CELLS = st.lists(st.sampled_from([*'0159.,-+e" \t#\0', "true", "nan", "é"]), max_size=4).map("".join)


@given(st.lists(st.tuples(CELLS, CELLS, st.sampled_from(["\n", "\r\n", "\r"])), max_size=4), st.sampled_from(",;\t "))
def test_the_fast_conversion_agrees_with_the_cell_by_cell_one(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(
        "".join(f"{a}{separator}{b}{end}" for a, b, end in [("a", "b", "\n"), (1, 2, "\n"), *rows]).encode()
    )
    with pytest.MonkeyPatch.context() as patch:
        expected = outcome(path)
        patch.setattr(csv_cells.CsvCells, "plain_numbers", lambda cells, _: np.full(len(cells.lines), np.nan))
        assert outcome(path) == expected


def test_formulas_are_written_as_text_and_read_back(tmp_path):
    texts = ["=1+1", "+a", "-b", "@c", "'=d", "e;=f"]
    write_table(tmp_path / "t.csv", {"=name": np.array(texts), "value": np.arange(6.0) - 1})
    lines = (tmp_path / "t.csv").read_text().splitlines()
    assert lines[:3] == ['"\'=name","value"', '"\'=1+1",-1.0', '"\'+a",0.0']
    table = read_table(tmp_path / "t.csv")
    assert (table.header, table.text(0)) == (("=name", "value"), texts)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(LimitError, match="2 GiB"):
        read_table(tmp_path / "t.csv")
