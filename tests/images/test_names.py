"""References, and the map that gives stand-ins for them. Nothing here builds or pulls."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm import InputError
from envfarm.farm.images import built_image, check_image
from envfarm.farm.images.image_map import current_map
from envfarm.farm.images.names import source_of
from envfarm.farm.images.references import parse_reference
from image_support import dockerfile, tar_of
from support import envfarm, write_files

PIN = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("name", "full", "is_on_loopback"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest", False),
        ("index.docker.io/python:3.11", "docker.io/library/python:3.11", False),
        (f"swebench/a__b:v1@{PIN}", f"docker.io/swebench/a__b@{PIN}", False),
        ("localhost.example.org:5000/a", "localhost.example.org:5000/a:latest", False),
        ("10.0.0.1:5000/a:1", "10.0.0.1:5000/a:1", False),
        ("localhost/a", "localhost/a:latest", True),
        ("127.0.0.1:5000/a:1", "127.0.0.1:5000/a:1", True),
    ],
)
def test_a_reference_means_what_it_does_to_docker(name, full, is_on_loopback):
    reference = parse_reference(name)
    assert (str(reference), reference.is_on_loopback) == (full, is_on_loopback)


@given(
    st.sampled_from(["", "a.io/", "localhost:5/", "docker.io/"]),
    st.lists(st.sampled_from(["a", "c_d", "library"]), min_size=1, max_size=3),
    st.sampled_from(["", ":v1", ":latest"]),
)
def test_every_spelling_is_the_same_reference(registry, parts, tag):
    name = registry + "/".join(parts) + tag
    spellings = (reference := parse_reference(name)).spellings()
    assert name in spellings
    assert {parse_reference(spelling) for spelling in spellings} == {reference}


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("docker.io/library/python:3.11", "python"),
        (f"python:3.11@{PIN}", "python"),
        ("python:3.12-slim", "node"),
        ("ubuntu", "postgres"),
        ("swebench/sweb.eval.a_1:v2", "oci-archive:{folder}/rows/sweb.eval.a_1-v2.tar"),
        ("ghcr.io/other/python:3.11", None),
        ("ubuntu:24.04", None),
    ],
)
def test_the_map_takes_any_spelling_and_patterns(use_map, tmp_path, name, image):
    use_map(
        '"python:*" = "node"',
        '"python:3.11" = "python"',
        '"docker.io/library/ubuntu:latest" = "postgres"',
        '"swebench/*" = "oci-archive:rows/{name}-{tag}.tar"',
    )
    found = current_map().look_up(parse_reference(name))
    assert (found and found[1]) == (image and image.format(folder=tmp_path))


def test_a_mapped_name_is_its_stand_in(use_map, tmp_path):
    use_map('"python:3.11" = "python"')
    assert source_of("python:3.11").identity == source_of("envfarm/python").identity
    assert source_of("python:3.12").identity != source_of("python").identity


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('"debian:12" = "pyton"', """map.toml: images."debian:12": unknown image 'pyton'"""),
        ('"debian:*" = "gone.tar"', "gone.tar: no such file"),
        ('"debian:12" = "Dockerfile"', "Dockerfile builds on itself"),
        ('"debian:12" = 1', "ENVFARM_IMAGE_MAP: .*map.toml: images.debian:12: should be a valid"),
    ],
)
def test_a_fault_in_the_map_is_named(use_map, tmp_path, line, message):
    use_map(line)
    with pytest.raises(InputError, match=message):
        check_image(dockerfile(tmp_path, "FROM debian:12"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("text.tar", "text.tar: not a tar archive"),
        ("files.tar", "files.tar: not an image"),
        ("oci:.", "not an OCI layout"),
        ("env/Dockerfile", "env/Dockerfile: no such file"),
    ],
)
async def test_a_bad_file_is_bad_input(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(write_files(tmp_path, {"text.tar": "text", "files.tar": tar_of({"a": b""})}))
    with pytest.raises(InputError, match=message):
        await built_image(name)


def test_shell_takes_a_name_with_a_tag_for_an_image(tmp_path):
    result = envfarm("shell", "Team/app:1", cwd=tmp_path, ENVFARM_HOME=tmp_path / "home")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "'Team/app:1' is not an image reference" in result.stderr
