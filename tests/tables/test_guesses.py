import numpy as np
import pyarrow as pa
import pytest

from fedlightning.dataset import Names
from fedlightning.tables.cells import Column
from fedlightning.tables.guesses import reason_to_leave_out

ROWS = range(120)
LABEL = Names(np.arange(120) % 3, ("Normal", "dos", "scan"))


def scattered(row):
    """Every row a different number, in no order."""
    return row * 47 % 120


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("peer", lambda row: f"10.0.0.{row % 2}", "an address"),
        ("peer", lambda row: f"fe80::{row % 5}" if row % 2 else "0", "an address"),
        ("peer", lambda row: f"00:1B:44:11:3A:B{row % 4}", "an address"),
        ("seen", lambda row: f"2024-01-0{row % 4 + 1}T10:00:00Z", "a timestamp"),
        ("seen", lambda row: f"{row % 4 + 1}/31/2024", "a timestamp"),
        ("seen", lambda row: f"{row % 4 + 1} Jan 2024", "a timestamp"),
        ("seen", lambda row: 1_700_000_000_000 + scattered(row), "a timestamp"),
        ("ts", lambda row: 1_554_198_358 + row % 2, "a timestamp"),
        ("Time", lambda row: row / 7, "a timestamp"),
        ("day", lambda row: 45_000 + row % 4, "a timestamp"),
        ("when", lambda row: 45_000 + scattered(row) / 7, "a timestamp"),
        ("n", lambda row: row + 500, "an identifier"),
        ("flowId", scattered, "an identifier"),
        ("Unnamed: 0", scattered, "an identifier"),
        ("__index_level_0__", scattered, "an identifier"),
        ("note", lambda row: f"c{row}x", "an identifier"),
        ("other", lambda row: row % 3 * 10, "a copy of the label"),
        ("bad", lambda row: row % 3 > 0, "a copy of the label"),
        ("tool", lambda row: "abcdef"[row % 6], "a copy of the label"),
        ("specific result", lambda row: row % 6, "a copy of the label"),
        ("attack_cat", lambda row: "ab"[row % 3 == 2], "a copy of the label"),
        ("subcategory", lambda row: "ab"[row % 2] if row % 3 else "c", "a copy of the label"),
        ("detail", lambda row: "ab"[row % 2] if row % 3 else "Normal", "a copy of the label"),
        ("detail", lambda row: "ab"[row % 2] if row % 3 else "-", "a copy of the label"),
        ("sublabel", lambda row: 7 if row % 3 == 1 else row % 2, "a copy of the label"),
        ("proto", lambda row: ["udp", "icmp"][row % 2] if row % 3 else "tcp", None),
        ("icmp_type", lambda row: 8 if row % 3 == 1 else row % 2, None),
        ("time", lambda row: 1 + scattered(row) / 500, None),
        ("bytes", lambda row: scattered(row) ** 5, None),
        ("src_port", lambda row: 40_000 + scattered(row), None),
        ("unit_id", lambda row: row % 4, None),
        ("version", lambda row: f"1.2.{row % 4}", None),
        ("protocol_type", lambda row: "abcd"[row % 4], None),
        ("syn", lambda row: row % 3 == 2, None),
        ("length", lambda row: row % 6, None),
        ("class", lambda row: 1, None),
        ("empty", lambda row: "", None),
    ],
)
def test_what_a_column_looks_like(name, cell, reason):
    column = Column.read(pa.array([str(cell(row)) for row in ROWS]).dictionary_encode(), ".")
    assert reason_to_leave_out(name, column, LABEL) == reason
