"""Runs one export: chooses the layout, writes it, and says what became of each episode."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from envfarm.controller.progress import Stage
from envfarm.errors import EnvfarmError, InputError
from envfarm.exports import atif, chat, table, tokens
from envfarm.exports.encoding import json_line
from envfarm.exports.output import is_a_stream, names_a_folder, new_file, new_folder
from envfarm.exports.report import Report
from envfarm.exports.source import Source
from envfarm.runs.selection import Selection

_JSON: dict[str, Callable[[Source], Iterator[dict[str, Any]]]] = {
    "atif": atif.trajectories,
    "chat": chat.chats,
    "tokens": tokens.rollouts,
}
_TABLES = {"csv": table.write_csv, "parquet": table.write_parquet}


def export(run: Path, kind: str, out: str, selection: Selection, stage: Stage) -> Report:
    """`out` is a path as it was typed, or `-`."""
    source = Source(run, selection, stage)
    try:
        if kind == "atif" and _wants_a_folder(out):
            _write_folder(source, out)
        else:
            _write_file(source, kind, out)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise EnvfarmError(f"cannot write {out}: {error.strerror or error}") from error
    return source.report


def _wants_a_folder(out: str) -> bool:
    is_json = out.lower().endswith((".json", ".jsonl"))
    return names_a_folder(out) or not (is_json or is_a_stream(out))


def _write_folder(source: Source, out: str) -> None:
    with new_folder(out, source.run, atif.SIGNATURE) as folder:
        for trajectory in atif.trajectories(source):
            (folder / f"{trajectory['trajectory_id']}.json").write_bytes(json_line(trajectory))
        _refuse_if_all_were_left_out(source)


def _write_file(source: Source, kind: str, out: str) -> None:
    with new_file(out, source.run) as file:
        if kind == "parquet" and file.isatty():
            raise InputError("parquet is binary, and this is a terminal; name a file with -o")
        if kind in _TABLES:
            _TABLES[kind](source, file)
        elif kind == "atif" and out.lower().endswith(".json"):
            _write_one_value(map(json_line, atif.trajectories(source)), file)
        else:
            file.writelines(map(json_line, _JSON[kind](source)))
        _refuse_if_all_were_left_out(source)


def _write_one_value(lines: Iterable[bytes], file: BinaryIO) -> None:
    """One trajectory is an ATIF document as it stands. Any other number is an array."""
    rest = iter(lines)
    if len(first := [*islice(rest, 2)]) == 1:
        file.writelines(first)
        return
    file.write(b"[\n")
    file.writelines(b"," * bool(place) + line for place, line in enumerate(chain(first, rest)))
    file.write(b"]\n")


def _refuse_if_all_were_left_out(source: Source) -> None:
    if not source.report.episodes and (causes := source.report.omissions()):
        raise InputError(f"{source.run}: no episode can be exported: {'; '.join(causes)}")
