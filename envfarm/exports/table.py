"""A row an episode, with each grader's score: as CSV for a spreadsheet, or as Parquet."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import Any, BinaryIO

from envfarm.errors import InputError
from envfarm.exports.source import Source
from envfarm.inputs import encodable
from envfarm.runs.attention import flags_of, scores_of
from envfarm.runs.rows import EpisodeRow

FORMAT = 1

_FIRST: dict[str, type] = {
    # A reader that does not expect the byte-order mark garbles the first name, so it is not `id`.
    "run": str,
    **dict.fromkeys(("id", "task", "group", "phase"), str),
    "step": int,
    **dict.fromkeys(("status", "stop"), str),
    **dict.fromkeys(("reward", "training_reward"), float),
}
_LAST: dict[str, type] = {
    "flags": list,
    **dict.fromkeys(("turns", "sampled_tokens", "retries"), int),
    **{f"seconds_{stage}": float for stage in ("restore", "model", "tools", "grading")},
    "error": str,
}
_ROW_GROUP = 5000

# Excel's cells hold 32,767 UTF-16 units, and a character may take two.
_CELL_CHARS = 16_000
_CONTROLS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_NUMERIC = re.compile(r"\d[\d.,:/%eE +-]*")


def write_csv(source: Source, file: BinaryIO) -> None:
    columns = _columns(source)
    text = io.TextIOWrapper(file, "utf-8-sig", errors="replace", newline="")
    try:
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        for record in _records(source):
            writer.writerow(_cell(record.get(name)) for name in columns)
            if _NUMERIC.fullmatch(record["task"]):
                source.report.caveats["looks_numeric"] += 1
    finally:
        text.detach()


def write_parquet(source: Source, file: BinaryIO) -> None:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError:
        raise InputError(
            "parquet needs pyarrow; install envfarm with its `parquet` extra"
        ) from None
    types = {str: pa.string(), int: pa.int64(), float: pa.float64(), list: pa.list_(pa.string())}
    fields = [(name, types[kind]) for name, kind in _columns(source).items()]
    schema = pa.schema(fields, metadata={"envfarm_format": str(FORMAT)})
    records = _records(source)
    with parquet.ParquetWriter(file, schema) as writer:
        while batch := [*islice(records, _ROW_GROUP)]:
            writer.write_table(pa.Table.from_pylist(batch, schema))


def _columns(source: Source) -> dict[str, type]:
    admitted = filter(source.selection.admits, source.every_row())
    scores = {
        _score(name): float for row in admitted for name in (_scored(source, row) or row).scores
    }
    return _FIRST | scores | _LAST


def _score(grader: str) -> str:
    return f"score_{encodable(grader)}"


def _scored(source: Source, row: EpisodeRow) -> EpisodeRow | None:
    """An older run has its scores only in its transcripts. None if that one is gone."""
    if row.scores or row.reward is None:
        return row
    if not (stored := source.transcript(row)):
        return None
    grades = stored.episode.grades
    return row.model_copy(update={"scores": scores_of(grades), "flags": flags_of(grades)})


def _records(source: Source) -> Iterator[dict[str, Any]]:
    run = source.run.resolve().name
    for found in source.selected():
        source.report.episodes += 1
        if not (row := _scored(source, found)):
            source.report.caveats["no_scores"] += 1
            row = found
        record = {"run": run, **row.model_dump(exclude={"scores", "seconds"})}
        record |= {_score(name): value for name, value in row.scores.items()}
        record |= {f"seconds_{stage}": value for stage, value in row.seconds.items()}
        yield {key: encodable(v) if isinstance(v, str) else v for key, v in record.items()}


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], value)[:_CELL_CHARS]
    return f"'{text}" if _needs_a_guard(text) else text


def _needs_a_guard(text: str) -> bool:
    """An apostrophe gets one too, so that a program can always take the first one off."""
    visible = dropwhile(lambda char: char.isspace() or not char.isprintable(), text)
    # Some spreadsheets take the full-width signs too.
    first = unicodedata.normalize("NFKC", next(visible, ""))
    return first.startswith(("=", "+", "-", "@")) or text.startswith(("'", "\t", "\r"))
