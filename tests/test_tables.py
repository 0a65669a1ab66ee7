import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optisim import OptisimError
from optisim.data.tables import read_table

ROWS = st.integers(2, 5).flatmap(
    lambda width: st.lists(
        st.lists(st.integers(-(10**6), 10**6), min_size=width, max_size=width), min_size=3, max_size=9
    )
)


@settings(max_examples=200)
@given(
    ROWS,
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", "."), (" ", "."), (" ", ","), ("|", ".")]),
    st.sampled_from(["", "Sweep of 3 May 2024\n", "Spectra averaged: 5\n# by hand\n\n", "sep=;\n"]),
    st.sampled_from(["", "\n\n", ">>>>>End<<<<<\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_any_way_of_saving_gives_the_clean_table(tmp_path, rows, marks, title, footer, encoding, ending):
    (separator, decimal), values = marks, np.array(rows) / 100
    names = [f"µ{letter}" for letter in "abcde"[: values.shape[1]]]
    lines = [separator.join(names), *(separator.join(f"{v:.2f}".replace(".", decimal) for v in row) for row in values)]
    (tmp_path / "t.csv").write_bytes((title + "\n".join(lines) + "\n" + footer).replace("\n", ending).encode(encoding))
    table = read_table(tmp_path / "t.csv")
    assert table.names == tuple(names)
    np.testing.assert_array_equal(table.numbers(range(len(names))), values)


@settings(max_examples=200)
@given(st.text('01.,;\t "e-a#\n', max_size=40))
def test_any_text_is_read_or_refused_in_words(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    try:
        table = read_table(tmp_path / "t.csv")
    except OptisimError as error:
        assert "t.csv" in str(error) and "cannot read" not in str(error)
    else:
        assert len(table.values) == len(table.lines) > 0


def test_columns_by_name_or_number_with_quoted_commas_and_padded_titles(tmp_path):
    (tmp_path / "t.csv").write_text(
        'My table,,\n,,\nName,Power,n\n"a, b","0,5",1\n,,\nc,"−1,25e1",2\n', encoding="utf-8"
    )
    table = read_table(tmp_path / "t.csv")
    assert (table.column("power"), table.column("3"), table.texts(0), table.skipped) == (1, 2, ["a, b", "c"], (1,))
    assert table.numbers([1, 2]).tolist() == [[0.5, 1], [-12.5, 2]]
    with pytest.raises(OptisimError, match="did you mean 'Power'"):
        table.column("powr")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3: 2 cells"),
        ("a,b,c\n1,2,3\n6,7,8\n4,5", "line 4: 2 cells"),
        ("a,b,c\n1,2,3\n4,x,6\n7,8,9\n", r"line 3, column 2 \(b\): 'x' is not a number"),
        ("a,b,c\n1,x,3\n4,5,6\n7,8,9\n", "line 2, column 2"),
        ("a,b,c\n1,,3\n4,5,6\n7,8,9\n", "the cell is empty"),
        ("a;b;c\n1,234;5;6\n7;8;9\n", "decimals or thousands"),
        ("a;b;c\n1,5;2.5;6\n7;8;9\n", "commas .* and points"),
        ("a;b;c\n1.234;5;6\n7;8;9\n", "the point of 1.234 on line 2 could"),
        ("\n \n", "holds no table"),
    ],
)
def test_damage_and_ambiguity_are_named(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(OptisimError, match=message):
        read_table(tmp_path / "t.csv").numbers([0, 1, 2])


@pytest.mark.parametrize(
    ("text", "labels", "skipped"),
    [
        ("n,a,b\n#1,1,2\nB,3,4\n# C,5,6\n#1,7,8\nB,9,9\n", ["#1", "B", "#1", "B"], (4,)),
        ("n,a,b\n#1,1,2\n#2,3,4\n", ["#1", "#2"], ()),
        ("n,a,b\nx,1,2\ny,3,4\nTotal,4,6\nMean,2,3\n", ["x", "y"], (4, 5)),
        ("n,a,b\nmax,1,2\nmin,3,4\nmax,4,6\n", ["max", "min", "max"], ()),
        ('n,a,b\n"two\nlines",1,2\ny,3,4\n', ["two lines", "y"], ()),
        ("n,a,b\n-,(nm),(mW)\n1.10,1,2\n1.1,3,4\n", ["1.10", "1.1"], (2,)),
        ("n\ta\tb\n1.550\t1\t2\n1.551\t3\t4\n", ["1.550", "1.551"], ()),
    ],
)
def test_rows_are_told_from_comments_totals_and_units(tmp_path, text, labels, skipped):
    (tmp_path / "t.csv").write_text(text)
    table = read_table(tmp_path / "t.csv")
    assert (table.names, table.texts(0), table.skipped) == (("n", "a", "b"), labels, skipped)
    assert table.numbers([1, 2])[0].tolist() == [1, 2]
