"""What Windows editors and zip files do to a script, any of which stops it running."""

import re
from codecs import BOM_UTF8

from envfarm.files import File

_SHEBANG = re.compile(rb"#! ?/.*")


def runnable(name: str, file: File) -> File:
    """Any other kind of file is left as it is."""
    if not _is_script(name, file):
        return file
    return File(data=file.data.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n"), mode=0o755)


def faults(name: str, file: File) -> list[str]:
    """What `runnable` would mend."""
    found = {
        "a BOM": file.data.startswith(BOM_UTF8),
        "CRLF line ends": b"\r\n" in file.data,
        "no run bit": not file.mode & 0o100,
    }
    return [fault for fault in found if found[fault]] if _is_script(name, file) else []


def _is_script(name: str, file: File) -> bool:
    shebang = _SHEBANG.match(file.data[:256].removeprefix(BOM_UTF8))
    looks_like_one = bool(shebang) or name.lower().endswith(".sh")
    # A NUL marks a script with an archive after it.
    return looks_like_one and file.kind == "file" and b"\0" not in file.data
