import csv
import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.traffic.capture.csv_text import Part, csv_text, quoted

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)


@given(st.lists(st.tuples(st.integers(-1, 2**63 - 1), st.integers(0, 10**9 - 1), TEXTS), min_size=1))
def test_the_csv_module_reads_what_is_written(rows):
    numbers, fractions, texts = zip(*rows, strict=True)
    parts = [Part(np.array(numbers)), Part(7, then="."), Part(np.array(fractions), digits=9)]
    text = csv_text([*parts, Part(np.arange(len(rows)), list(map(quoted, texts)))], len(rows)).decode()
    expected = [["" if number < 0 else str(number), f"7.{fraction:09}", name] for number, fraction, name in rows]
    assert list(csv.reader(io.StringIO(text, newline=""))) == expected
