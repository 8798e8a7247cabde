import re
import runpy
from pathlib import Path

import notify
from notify import Message, deliver
from notify.templates import render


def test_old_files_are_gone():
    assert not list(Path("mailer").rglob("*.py"))
    for path in ["mailer.py", "notify/utils.py", "notify/legacy.py"]:
        assert not Path(path).exists()


def test_old_names_are_gone():
    assert Message.__name__ == "Message"
    assert sorted(notify.__all__) == ["Message", "deliver"]
    old_name = re.compile(r"\b(mailer(?!/2)|Mail|utils|format_fax)\b")
    for path in [Path("README.md"), Path("channels.ini"), *Path("notify").rglob("*.py")]:
        code = [line for line in path.read_text().splitlines() if not line.lstrip().startswith("#")]
        assert not old_name.search("\n".join(code)), path


def test_readme_uses_the_new_names():
    readme = Path("README.md").read_text()
    assert "python3 -m notify" in readme
    assert "MAILER_SENDER" in readme


def test_email_is_unchanged(monkeypatch):
    monkeypatch.setenv("MAILER_SENDER", "accounts@example.com")
    assert deliver("email", Message("buyer@example.com", render("Due $day", day="today"))) == (
        "From: accounts@example.com\nTo: buyer@example.com\nX-Mailer: mailer/2\n\nDue today"
    )


def test_sms_is_unchanged():
    assert deliver("sms", Message("555-0100", "x" * 161)) == f"555-0100: {'x' * 157}..."


def test_command_line(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["notify", "sms", "555-0100", "Monday"])
    runpy.run_module("notify", run_name="__main__")
    assert capsys.readouterr().out == "555-0100: Your payment is due on Monday.\n"
