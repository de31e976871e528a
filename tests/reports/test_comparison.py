import json
import shutil

import pytest

import fedlightning
from fedlightning.cli import main
from fedlightning.errors import UserError
from fedlightning.reports.page import _OUR_FILES
from tests.reports.test_lead import table_of, top_of
from tests.samples import write_table
from tests.test_commands import TABLE, metrics_of


def test_runs_that_differ_in_the_seed_alone_are_one_row_and_are_paired_by_it(folders, tmp_path, capsys):
    runs = [folders / name for name in ("table", "tree", "seed_1")]
    before = {path: path.stat().st_mtime_ns for run in runs for path in run.rglob("*")}
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "new" / "out")]) == 0
    out, printed = tmp_path / "new" / "out", capsys.readouterr()
    assert (printed.out.strip(), printed.err) == (str(out / "report.html"), "")
    first, tree, second = (metrics_of(run)["test"]["accuracy"] for run in runs)
    assert float(table_of(out, "global")["table (MLP, 2 seeds)"]["accuracy"]) == pytest.approx((first + second) / 2)
    (difference,) = table_of(out, "differences").values()
    assert (float(difference["accuracy"]), difference["pairs"]) == (tree - first, "1")
    assert [(line["runs"], line["changes"]) for line in table_of(out, "changes").values()] == [
        ("table, seed_1", "nothing"),
        ("tree", "reference: tree"),
    ]
    assert "comparable" not in top_of(out) and folders.name not in (out / "report.html").read_text()
    assert {path: path.stat().st_mtime_ns for run in runs for path in run.rglob("*")} == before


@pytest.mark.parametrize("has_digest", [True, False])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"data.path": "other.csv"}, "other data"),
        ({"data.path": "other.csv", "seed": 1}, "other data"),
        ({"split.test": 0.3}, "another split, and so other test samples (split.test: 0.3)"),
        ({"split.test": 0.3, "seed": 1}, "another split"),
        ({"data.drop_classes": ["Probe"]}, "other data and classes"),
    ],
)
def test_runs_on_other_data_splits_or_classes_are_not_compared(
    folders, table_settings, tmp_path, monkeypatch, capsys, changes, reason, has_digest
):
    monkeypatch.chdir(tmp_path)
    rows = table_settings["data.path"].read_text().splitlines()
    (tmp_path / "other.csv").write_text("\n".join(rows[:-50]))
    run = fedlightning.fit(TABLE, table_settings | changes | {"reference": "tree"}, out="other", quiet=True).path
    if not has_digest:  # as an earlier release stored it
        (run / "metrics.json").write_text(json.dumps({k: v for k, v in metrics_of(run).items() if k != "dataset"}))
    assert main(["report", str(folders / "table"), "other", "--out=out"]) == 0
    for text in (capsys.readouterr().err, top_of(tmp_path / "out")):
        assert "other is not comparable with table" in text and reason in text
    assert "ahead" not in top_of(tmp_path / "out") and not (tmp_path / "out" / "tables" / "differences.csv").exists()


def test_the_samples_decide_and_not_their_files_name(table_settings, tmp_path):
    def tree(path, out):
        return fedlightning.fit(
            TABLE, table_settings | {"data.path": path, "reference": "tree"}, out=out, quiet=True
        ).path

    first = tree(write_table(tmp_path / "a.csv"), tmp_path / "first")
    moved = tree(write_table(tmp_path / "b.csv"), tmp_path / "moved")
    changed = tree(write_table(tmp_path / "a.csv", seed=1), tmp_path / "changed")
    fedlightning.report([first, moved, changed], out=tmp_path / "out")
    assert [line["group"] for line in table_of(tmp_path / "out", "global").values()] == ["1", "1", "2"]


def test_a_later_report_in_the_same_folder_leaves_no_stale_table_and_spares_the_users_files(folders, tmp_path):
    fedlightning.report([folders / "table", folders / "tree"], out=tmp_path)
    mine = shutil.copy(tmp_path / "tables" / "differences.csv", tmp_path / "tables" / "differences_kept.csv")
    fedlightning.report(folders / "tree", out=tmp_path)
    written = {path.relative_to(tmp_path) for path in tmp_path.glob("*/*") if path != mine}
    assert written == {path.relative_to(folders / "tree") for path in (folders / "tree").glob("[tf]*s/*")}
    assert mine.exists()


def test_every_file_of_a_report_is_known_as_its_own(folders):
    names = {f"{path.parent.name}/{path.name}" for path in folders.glob("*/[tf]*s/*")}
    assert len(names) > 50 and all(map(_OUR_FILES.fullmatch, names))


@pytest.mark.parametrize(
    ("names", "out", "message"),
    [
        (["table", "tree"], None, "Give --out"),
        (["table", "tree"], "table", "holds more than a report"),
        (["table"], "many.csv", "holds more than a report"),
        (["table", "study"], "new", "is a study"),
        (["table", "tree/../table"], "new", "given twice"),
        (["table", "absent"], "new", "neither a run folder nor"),
        ([], "new", "Name a run folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(folders, names, out, message):
    with pytest.raises(UserError, match=message):
        fedlightning.report([folders / name for name in names], out=out and folders / out)
    assert not (folders / "new").exists()
