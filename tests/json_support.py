"""Reads what `--json` prints."""

import json


def read_json_output(result, status=0):
    """The fields of a command that completed, other than those that every command has."""
    assert result.returncode == status, result.stderr
    report = json.loads(result.stdout)
    assert (report.pop("format"), report.pop("error")) == (1, None)
    return report
