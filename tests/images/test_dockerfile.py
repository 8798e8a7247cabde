"""Reading Dockerfiles and their contexts. Nothing here builds."""

import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm import InputError
from envfarm.farm.images import check_image, context
from envfarm.farm.images.context import Context
from envfarm.farm.images.dockerfile import parse_dockerfile
from envfarm.farm.images.instructions import Fault, split_instructions
from envfarm.farm.images.names import source_of
from envfarm.runs.start import Start
from image_support import dockerfile
from support import add_task, write_files

COPY_ALL = "FROM scratch\nCOPY . /app\n"


def given_to_the_build(folder, *sources):
    (copy := folder.with_name("copy")).mkdir()
    Context(folder / "Dockerfile", sources).digest(copy_to=copy)
    return sorted(
        str(p.relative_to(copy)) for p in copy.rglob("*") if p.is_symlink() or p.is_file()
    )


def test_bases_are_found_through_arguments_stages_copies_and_mounts():
    parsed = parse_dockerfile(
        'ARG V="3.11"\nARG BASE=python:${V}-${FLAVOUR:-slim}\n'
        "from --platform=$BUILDPLATFORM golang as Tools\n"
        "FROM ${BASE} AS middle\n"
        "COPY --from=tools /a /a\nCOPY --from=0 /b /b\nCOPY --link --from=ghcr.io/x/uv /uv /bin/\n"
        "RUN --mount=from=busybox,target=/b --mount=source=lock,target=/l true\n"
        'FROM middle\nADD ["a b", "https://example.org/c", "/d/"]\n'
    )
    assert parsed.bases == {"golang": 3, "python:3.11-slim": 4, "ghcr.io/x/uv": 7, "busybox": 8}
    assert (parsed.last_base, parsed.sources) == (1, ["lock", "a b"])


def test_continued_lines_skip_comments_and_blank_lines():
    (step,) = split_instructions("# note\n\n  run a \\ \n# no\n\n b\\\nc # kept\n")
    assert (step.line, str(step)) == (3, "RUN a  bc # kept")


@pytest.mark.parametrize("command", ["echo '<<A' \"a <<B\"", "cat <<<C", "echo $((1 << 2))"])
def test_what_only_looks_like_a_here_document_is_a_command(command):
    assert [step.heredocs for step in split_instructions(f"RUN {command}\nRUN true")] == [(), ()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1: there is no FROM"),
        ("RUN true", "1: RUN comes before the first FROM"),
        ("# escape=`\nFROM scratch", "1: the escape directive is not supported"),
        ("FROM $BASE", "1: '$BASE' is empty"),
        ("FROM --platform=linux/arm64 scratch", "1: FROM --platform=linux/arm64 is not supported"),
        ("FROM envfarm/pyton", "1: unknown image 'envfarm/pyton'; did you mean 'python'?"),
        ("FROM envfarm/python:3.12", "1: unknown image 'envfarm/python:3.12'"),
        ("FROM oci-archive:/srv/image.tar", "1: 'oci-archive:/srv/image.tar' is not an image ref"),
        ("FROM scratch\nCOPPY a b", "2: unknown instruction 'COPPY'; did you mean 'copy'?"),
        ("FROM scratch\nONBUILD RUN true", "2: ONBUILD is not supported"),
        ("FROM scratch\nCOPY --parents a b", "2: COPY --parents is not supported"),
        ("FROM scratch\nCOPY a", "2: COPY needs a source and a destination"),
        ("FROM scratch\nADD https://example.org/a.git /a", "2: ADD of a git repository is not"),
        ("FROM scratch\nRUN --network=none true", "2: RUN --network=none is not supported"),
        ("FROM scratch\nRUN --mount=type=secret,id=a true", "2: RUN --mount=type=secret is not"),
        ("FROM scratch\nRUN <<EOF\ntrue", "2: no line ends the here-document EOF"),
        ("FROM scratch\nCOPY <<EOF /a\n$HOME\nEOF", "2: expanding $ or \\ in a here-document"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError) as raised:
        check_image(path := dockerfile(tmp_path, text))
    assert str(raised.value).startswith(f"{path}:{message}")


WORDS = "FROM RUN COPY ARG AS a $a ${a:-b} <<E <<-'E' E --from=a --mount= \\ # ' \" [ ] [] ="


@given(st.lists(st.lists(st.sampled_from(WORDS.split()), max_size=5).map(" ".join), max_size=6))
def test_any_text_is_refused_or_becomes_one_line_a_step(lines):
    with suppress(Fault):
        steps = [step for s in parse_dockerfile("\n".join(["FROM a", *lines])).stages for step in s]
        again = split_instructions("\n".join(map(str, steps)))
        assert [step.keyword for step in again] == [step.keyword for step in steps]


def test_only_content_decides_what_an_image_is(tmp_path):
    text = "FROM scratch\nCOPY src /app\nRUN <<EOF\ntrue\nEOF\n"
    clean = source_of(dockerfile(tmp_path / "a", text, {"src/a.py": "1"}))
    saved = "\ufeff# A note.\r\n" + text.replace("\n", "\r\n")
    strays = {"src/.DS_Store": "", "src/__pycache__/a.pyc": "", "not copied": ""}
    copy = source_of(dockerfile(tmp_path / "tâche b", saved, {"src/a.py": "1", **strays}))
    assert copy.identity == clean.identity

    edited = dockerfile(tmp_path / "c", text, {"src/a.py": "2"})
    other_step = dockerfile(tmp_path / "d", text.replace("true", "false"), {"src/a.py": "1"})
    runnable = dockerfile(tmp_path / "e", text, {"src/a.py": "1"})
    os.chmod(tmp_path / "e/src/a.py", 0o755)
    others = {source_of(path).identity for path in (edited, other_step, runnable)}
    assert len(others | {clean.identity}) == 4


def test_a_regrade_notices_a_changed_dockerfile_but_not_a_moved_one(tmp_path, use_map):
    def start(folder, content):
        path = dockerfile(tmp_path / folder, "FROM debian:12\nCOPY a /", {"a": content})
        return Start.of(add_task(image=path))

    stored = start("first", "1")
    use_map('"debian:12" = "python"')
    assert stored.what_changed(start("moved", "1")) is None
    assert stored.what_changed(start("edited", "2")) == "image"


def test_a_tasks_hidden_files_stay_out(tmp_path):
    hidden = ["task.toml", "instruction.md", "tests/a.py", "solution/solve.sh"]
    names = [*hidden, *(f"other/{name}" for name in hidden), "workspace/tests/b.py"]
    folder = write_files(tmp_path / "task", dict.fromkeys(names, ""))
    assert given_to_the_build(folder, ".", "tests") == ["workspace/tests/b.py"]
    with pytest.raises(InputError, match="Dockerfile: cannot copy tests, which a task keeps out"):
        check_image(dockerfile(folder, "FROM scratch\nCOPY ./tests/a.py /"))


def test_dockerignore_follows_dockers_rules(tmp_path):
    rules = "\ufeff# note\r\n*.md\r\n!README.md\n ./build/ \n**/*.log\ndata\n!data/keep\n.docker*"
    kept = ["README.md", "data/keep", "src/a.md", "src/build/a"]
    names = [*kept, "a.md", "build", "a.log", "src/deep/a.log", "data/big"]
    folder = write_files(tmp_path / "task", dict.fromkeys(names, "") | {".dockerignore": rules})
    assert given_to_the_build(folder, ".") == kept


def test_a_source_that_is_a_link_brings_its_target_only_from_the_context(tmp_path):
    write_files(tmp_path, {"outside/secret": "", "task/real/a": ""})
    (tmp_path / "task/in").symlink_to("real")
    (tmp_path / "task/out").symlink_to("../outside")
    found = given_to_the_build(tmp_path / "task", "in/a", "out/secret", "../outside")
    assert found == ["in", "out", "real/a"]
    assert os.readlink(tmp_path / "copy/out") == "../outside"


def test_a_context_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "MOST_FILES", 2)
    with pytest.raises(InputError, match="Dockerfile: it copies more than 2 files"):
        _ = source_of(dockerfile(tmp_path, COPY_ALL, {"a": "", "b": ""})).identity
