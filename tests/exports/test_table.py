import csv
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from envfarm.errors import InputError
from exports.samples import SEEN, STORED, episode, export_to, grade, nasty_episode

FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(1)", "  =1", "\t=1", "\n=1", "\u200b=1", "\uff1d1", "'x"]
PLAIN = ['a,"b"\r\n=1', "caf\xe9 \u65e5\u672c", "a=b", "007", "1e5", "1-2"]


def table(tmp_path, run):
    report = export_to(tmp_path / "out.csv", run, "csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)], report


@pytest.fixture
def named(run_of):
    return run_of([episode(task=name, training_reward=-0.25) for name in FORMULAS + PLAIN])


def test_a_formula_is_guarded_and_all_else_is_unchanged(tmp_path, named):
    rows, report = table(tmp_path, named)
    assert [row["task"] for row in rows] == [f"'{name}" for name in FORMULAS] + PLAIN
    assert report.caveats == {"looks_numeric": 3}
    written = (tmp_path / "out.csv").read_bytes()
    assert written.startswith(b"\xef\xbb\xbf") and b",-0.25," in written and b',"007",' in written


def test_every_grader_has_a_column_however_late_it_appears(tmp_path, run_of):
    late = episode(grades=[grade(0.5), grade(0.25), grade(1, "=rubric")])
    rows, _ = table(tmp_path, run_of([episode(None, error="lost"), episode(), late]))
    names = ["score_pytest", "score_pytest#2", "score_=rubric", "reward", "error"]
    assert [[row[name] for name in names] for row in rows] == [
        ["", "", "", "", "lost"],
        ["1.0", "", "", "1.0", ""],
        ["0.5", "0.25", "1.0", "1.0", ""],
    ]


def test_a_cell_fits_a_spreadsheet_and_holds_no_control_character(tmp_path, run_of):
    (nasty, long), _ = table(
        tmp_path, run_of([nasty_episode(), episode(task="\U0001f600" * 10**5)])
    )
    assert nasty["task"] == "nul \\x00 name ? line \u2028 \\x85 escape \\x1b[2J \U0001f600"
    assert len(long["task"].encode("utf-16-le")) // 2 < 32767


def test_an_older_runs_scores_come_from_the_transcripts_that_it_has(tmp_path):
    run = shutil.copytree(STORED / "run-1", tmp_path / "run")
    (run / "transcripts/train-00001-0000-001.json").unlink()
    rows, report = table(tmp_path, run)
    assert [row["score_cases"] for row in rows] == ["", "1.0"]
    assert report.caveats == {"no_scores": 1}


@pytest.mark.heavy
def test_parquet_has_the_same_columns_with_real_types(tmp_path, run_of):
    from pyarrow import parquet

    run = run_of([episode(None), episode(0.5, task="=007"), nasty_episode()])
    export_to(tmp_path / "out.parquet", run, "parquet")
    read = parquet.read_table(tmp_path / "out.parquet")
    assert {*read.column_names} - {*table(tmp_path, run)[0][0]} == {f"score_{SEEN}"}
    assert read["task"].to_pylist() == ["add", "=007", SEEN]
    assert read["score_pytest"].to_pylist() == [None, 0.5, None]
    assert [str(read[name].type) for name in ("step", "reward", "error")] == [
        *("int64", "double", "string")
    ]
    export_to(tmp_path / "none.parquet", run, "parquet", task="none")
    assert parquet.read_table(tmp_path / "none.parquet").num_rows == 0


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="`parquet` extra"):
        export_to(tmp_path / "out.parquet", STORED / "run-1", "parquet")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice Calc")
def test_libreoffice_finds_no_formula(tmp_path, named):
    """With its options to trim spaces, evaluate formulas and keep quoted fields as text."""
    table(tmp_path, named)
    options = "--infilter=CSV:44,34,76,1,,0,true,true,false,false,true,,true"
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", options, "--convert-to", "fods", "out.csv"]
    subprocess.run(command, cwd=tmp_path, check=True)
    _, *rows = ElementTree.parse(tmp_path / "out.fods").findall(".//{*}table-row")
    kind = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
    assert "table:formula" not in (tmp_path / "out.fods").read_text()
    assert [row[2].get(kind) for row in rows] == ["string"] * len(FORMULAS + PLAIN)
    assert ["".join(row[2].itertext()).strip() for row in rows[-5:]] == PLAIN[-5:]
    numbers = {"".join(cell.itertext()).strip() for cell in rows[0] if cell.get(kind) == "float"}
    assert "-0.25" in numbers
