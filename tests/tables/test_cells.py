import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.errors import UserError
from fedlightning.tables.cells import Column, decimal_mark, read_number


def texts(*cells):
    return pa.array(cells, pa.string()).dictionary_encode()


def meanings(column):
    values = [*column.numbers.tolist(), *column.words, None]
    return [values[code] for code in column.codes]


@pytest.mark.parametrize(
    ("text", "mark", "meaning"),
    [
        (" 12 ", ".", 12),
        ("+.5", ".", 0.5),
        ("1.472E9", ".", 1_472_000_000),
        ("-6.8e37", ".", -6.8e37),
        ("1e999", ".", math.inf),
        ("-Infinity", ".", -math.inf),
        ("0x00002EA2", ".", 2 * 4096 + 14 * 256 + 10 * 16 + 2),
        ("0x" + "f" * 256, ".", "0x" + "f" * 256),
        ("TRUE", ".", 1),
        ("false", ".", 0),
        ("1,234,567.5", ".", 1_234_567.5),
        ("1.234.567,5", ",", 1_234_567.5),
        ("1\N{NO-BREAK SPACE}234,5", ",", 1234.5),
        ("\N{MINUS SIGN}3", ".", -3),
        ("(3.5)", ".", -3.5),
        ("3-", ".", -3),
        ("50%", ".", 0.5),
        ("１２", ".", 12),
        ("  9.5 M", ".", 9_500_000),
        ("1,1G", ",", 1_100_000_000),
        ("2 KiB", ".", 2048),
        ("512 B", ".", 512),
        ("9.5 m", ".", "9.5 m"),
        ("5G", ".", "5g"),
        ("1_000", ".", "1_000"),
        ("12,5", ".", "12,5"),
        ("192.168.100.200", ",", "192.168.100.200"),
        (" TCP. ", ".", "tcp"),
        ("None", ".", "none"),
        *[(text, ".", None) for text in ("", " ", "-", "?", "NaN", "N/A", "NULL", "#DIV/0!")],
    ],
)
def test_a_cell_has_one_meaning(text, mark, meaning):
    assert meanings(Column.read(texts(text), mark)) == [meaning]


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.sampled_from(".,"))
def test_floats_come_back_exactly_by_both_ways_of_reading(numbers, mark):
    written = [repr(number).replace(".", mark) for number in numbers]
    assert Column.read(texts(*written), mark).as_numbers().tolist() == numbers
    assert [read_number(text, mark) for text in written] == numbers


@given(st.integers(-(10**14), 10**14))
def test_grouped_and_hex_numbers(cents):
    english = f"{cents / 100:,.2f}"
    assert read_number(english) == read_number(english.translate(str.maketrans(".,", ",.")), ",") == cents / 100
    assert read_number(hex(cents)) == cents


@given(st.lists(st.lists(st.text(max_size=4) | st.sampled_from(["1", "1.0", "a", "A", ""]), min_size=1), min_size=1))
def test_joining_and_selecting_keep_every_cell(parts):
    whole = meanings(Column.read(texts(*(cell for part in parts for cell in part)), "."))
    joined = Column.concatenate([Column.read(texts(*part), ".") for part in parts])
    assert meanings(joined) == whole
    odd = joined[np.arange(len(whole)) % 2 == 1]
    assert meanings(odd) == whole[1::2]
    assert odd.distinct == len(set(whole[1::2]) - {None})


def test_a_bare_prefix_counts_among_numbers_and_never_among_categories():
    assert meanings(Column.read(texts("10K", "7"), ".")) == [10_000, 7]
    assert meanings(Column.read(texts("10K"), ".", numeric=True)) == [10_000]
    assert meanings(Column.read(texts("2.4 G", "7"), ".", numeric=False)) == ["2.4 g", 7]


@given(st.integers(1, 9999), st.sampled_from([("k", 3), ("M", 6), ("G", 9), ("T", 12)]))
def test_scaled_numbers_are_exact(tenths, prefix):
    assert meanings(Column.read(texts(f"{tenths / 10} {prefix[0]}"), ".")) == [tenths * 10 ** (prefix[1] - 1)]


def test_spellings_of_zero_are_one_category():
    column = Column.read(texts("0", "0.0", "-0", "0x00", "GET"), ".")
    assert (column.names(), column.numeric) == (("0", "get"), False)


@pytest.mark.parametrize(
    ("cells", "separator", "mark"),
    [
        (["1,234", "0,5"], ";", ","),
        (["1,234", "0.5"], ";", "."),
        (["9,5 M", "7"], ";", ","),
        (["1.234"], ",", "."),
        (["10.100.100.100", "7"], ";", "."),
        ([*map(str, range(1000)), "0,5"], ";", ","),
    ],
)
def test_the_numbers_show_the_decimal_mark(cells, separator, mark):
    assert decimal_mark({"a": texts(*cells)}, separator, "f") == mark


@pytest.mark.parametrize(("cell", "separator"), [("1,234", ","), ("1,234", ";"), ("1.234", ";")])
def test_an_ambiguous_decimal_mark_is_not_guessed(cell, separator):
    with pytest.raises(UserError, match=rf"'{cell}' in column 'a'.*data\.decimal"):
        decimal_mark({"a": texts(cell, "7")}, separator, "f")
