from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.datamodules.sources import Table
from fedlightning.dataset import Names
from fedlightning.errors import UserError
from fedlightning.tables.times import read_times

LAYOUTS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y/%m/%d %H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %H:%M:%S",
    "%d/%m/%Y %I:%M:%S %p",
    "%m/%d/%y %H:%M:%S",
    "%d-%b-%y %H:%M:%S",
    "%b %d, %Y %H:%M:%S",
    "%b %e, %Y %H:%M:%S.000000000 CEST",
    "%b %e, %Y %H:%M:%S.000000000 W. Europe Standard Time",
    "%m/%d/%Y %I:%M:%S %p EST",
    "%d/%b/%Y:%H:%M:%S +0000",
    "%m/%d/%y-%H:%M:%S.000000",
]


def times(*texts):
    return read_times(Names(np.arange(len(texts)), texts), "when").tolist()


def timed(path, **settings):
    return Table(str(path), label="label", **settings).adapted(reads_times=True, two_classes=False).load(0)


@given(st.sampled_from(LAYOUTS), st.lists(st.integers(10**9, 2 * 10**9), max_size=30))
def test_dates_in_usual_layouts_give_their_seconds(layout, seconds):
    seconds = [1_703_500_000, *seconds]  # 25 December, which tells the day from the month
    assert times(*(datetime.fromtimestamp(each, UTC).strftime(layout) for each in seconds)) == seconds


def test_zones_fractions_and_numbers():
    assert times("1970-01-01T02:00:01.5+02:00", "1970-01-01 00:00:02") == [1.5, 2]
    assert times("13/01/1970 00:00:00,25", "13/01/1970 00:00:01") == [12 * 86400 + 0.25, 12 * 86400 + 1]
    assert times("1700000000.5", " 45000,25", "1,700,000,000") == [1700000000.5, 45000.25, 1700000000]


def test_days_and_hours_alone():
    assert times("02-Jan-70", "13-Jan-70") == [86400, 12 * 86400]
    assert times("13/01/70 00", "13/01/70 05") == [12 * 86400, 12 * 86400 + 5 * 3600]


def test_the_names_of_two_zones_are_not_passed_over():
    with pytest.raises(UserError, match="holds 'Oct 27, 2024 02:30:00 Summer Time', 'Oct 27"):
        times("Oct 27, 2024 02:30:00 Summer Time", "Oct 27, 2024 02:10:00 Standard Time")


def test_days_and_months_may_be_in_doubt_only_if_the_order_is_not():
    assert np.argsort(times("03/07/2017 09:00", "03/07/2017 08:00", "04/07/2017 01:00")).tolist() == [1, 0, 2]
    with pytest.raises(UserError, match="whether the day or the month stands first"):
        times("01/02/2017 09:00", "02/01/2017 08:00")


@pytest.mark.parametrize("texts", [("23:59:59", "00:00:01"), (" 2021 22:14:30.939803000",), ("noon", "1"), ("",)])
def test_what_is_no_whole_date_is_refused(texts):
    with pytest.raises(UserError, match=r"'when' holds .* neither a number nor a date"):
        times(*texts)


def test_the_time_column_is_found_or_named_and_is_no_feature(tmp_path):
    lines = [f"{row % 7},2024-05-01 10:00:{59 - row:02},{row * 3 % 11},{'ab'[row % 2]}" for row in range(40)]
    (path := tmp_path / "t.csv").write_text("\n".join(["size,Seen,step,label", *lines, "1,,1,a"]))
    found = timed(path)
    assert np.diff(found.time[:-1]).tolist() == [-1] * 39 and np.isnan(found.time[-1])
    assert any("'Seen' gives the rows' times" in warning for warning in found.warnings)
    named = timed(path, time_column="STEP")
    assert named.time[:3].tolist() == [0, 3, 6] and [feature.name for feature in named.features] == ["size"]
    assert Table(str(path), label="label").load(0).time is None
    with pytest.raises(UserError, match=r"data.time_column.*'stamp'"):
        timed(path, time_column="stamp")


def test_a_parquet_timestamp_is_read(tmp_path):
    stamps = pa.array([1_700_000_000_500, 1_600_000_000_000], pa.timestamp("ms"))
    pq.write_table(pa.table({"at": stamps, "size": [1, 2], "label": ["a", "b"]}), tmp_path / "t.parquet")
    assert timed(tmp_path / "t.parquet").time.tolist() == [1_700_000_000.5, 1_600_000_000]


def test_a_table_without_times_is_refused(tmp_path):
    (path := tmp_path / "t.csv").write_text("size,time,label\n1,0.2,a\n2,0.1,b\n")  # a duration
    with pytest.raises(UserError, match=r"no column of .* looks like a timestamp. Name the column in data.time_column"):
        timed(path)
