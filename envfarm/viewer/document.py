"""Joins the files of `page/` into the one HTML document that both the server and a report use."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass
from importlib import resources

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|const|class) (\w+))", re.MULTILINE)
_SEPARATORS = (",\n", ": ")
_STYLES = ("theme", "layout", "charts", "transcript")


@dataclass(frozen=True)
class Document:
    html: str
    policy: str
    """Its Content-Security-Policy: nothing runs or loads but its own script and style."""


def document(report: str | None = None) -> Document:
    """With no `report`, which is the output of `to_json`, the page asks its server."""
    style = "".join(_read(f"{name}.css") for name in _STYLES)
    script = "".join(_modules("main", {}).values())
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:;"
        " base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    ) + ("" if report else "; connect-src 'self'")
    parts = {"policy": policy, "style": style, "script": script, "report": report or ""}
    return Document(_read("index.html").format(**parts), policy)


def to_json(value: object) -> str:
    """Strict JSON, in ASCII, that cannot end a script element. NaN becomes the string "NaN".

    Each value has a line, for whoever greps a report.
    """
    try:
        text = json.dumps(value, allow_nan=False, separators=_SEPARATORS)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str), separators=_SEPARATORS)
    return text.replace("<", "\\u003c")


def _modules(name: str, done: dict[str, str]) -> dict[str, str]:
    """Each in a scope of its own, after those it imports: a file:// page cannot load modules."""
    if name not in done:
        source = _read(f"{name}.js")
        for _, needed in _IMPORT.findall(source):
            _modules(needed, done)
        exports = ", ".join(exported for _, exported in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub(r"const \1 = $\2;", source))
        done[name] = f"const ${name} = (() => {{\n{body}return {{ {exports} }};\n}})();\n"
    return done


def _read(name: str) -> str:
    return (resources.files("envfarm.viewer") / "page" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
