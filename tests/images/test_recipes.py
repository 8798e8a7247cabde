import pytest

from envfarm import InputError
from envfarm.farm.images import check_image, get_image, recipe_for
from envfarm.farm.images.names import source_of


def test_a_recipe_file_is_parsed_again_only_when_it_changes(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('suite = "bookworm"\npackages = ["jq"]')
    assert recipe_for(str(path)) is recipe_for(str(path))
    path.write_text('suite = "bookworm"\npackages = ["make"]')
    assert recipe_for(str(path)).packages == ["make"]


def test_the_suffix_may_be_in_capitals(tmp_path):
    (path := tmp_path / "MINE.TOML").write_text('suite = "bookworm"\npackages = ["jq"]')
    assert recipe_for(str(path)).packages == ["jq"]


def test_an_impossible_path_is_bad_input():
    with pytest.raises(InputError, match="not a valid path"):
        recipe_for("a\0.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('packages = ["jq"]', "give either suite"),
        ('suite = "bookworm"\nbase = "python"', "give either suite"),
        ('base = "pyton"', "base: unknown image 'pyton'"),
        ('base = "../Dockerfile"', "base: should be a bundled recipe or an image reference"),
        ('base = "python"\npip = ["--index-url=x"]', r"pip\[0\]: should be a requirement"),
    ],
)
def test_a_fault_is_named_with_its_key(tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=f"mine.toml: {message}"):
        check_image(str(path))


def test_the_python_image_keeps_its_place_in_users_caches():
    assert source_of("python").bases[0].own_digest == "3c433a1fa9c069c332cc947a"


@pytest.mark.vm
async def test_settings_alone_need_no_new_disk(tmp_path):
    settings = 'base = "python"\nworkdir = "/app"\nuser = "nobody"\nenv = { A = "1" }'
    (path := tmp_path / "mine.toml").write_text(settings)
    image, base = await get_image(str(path)), await get_image("python")
    assert (image.digest, image.warm) == (base.digest, base.warm)
    assert (image.workdir, image.user, image.env) == ("/app", "nobody", {"A": "1"})


@pytest.mark.slow
@pytest.mark.vm
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "mine.toml",
            'base = "python"\npackages = ["make"]\npip = ["six==1.16.0"]\n'
            'run = ["echo $A > /a"]\nenv = { A = "1" }',
        ),
        (
            "Dockerfile",
            "FROM python:3.11\nENV A=1\nRUN apt-get update && apt-get install -y make\n"
            "RUN pip install six==1.16.0 && python -m venv /opt/venv && echo $A > /a",
        ),
    ],
)
async def test_apt_and_pip_work_on_the_python_image(sandboxes, use_map, tmp_path, name, text):
    use_map('"python:3.11" = "python"')
    (path := tmp_path / name).write_text(text)
    async with sandboxes.restore(await sandboxes.snapshot(str(path))) as vm:
        script = "command -v make; python -c 'import six; print(six.__version__)'; cat /a; echo $A"
        assert (await vm.exec(script)).stdout == b"/usr/bin/make\n1.16.0\n1\n1\n"


@pytest.mark.slow
@pytest.mark.vm
@pytest.mark.parametrize(
    ("name", "script", "output"),
    [
        ("node", "node -p '6 * 7' && npm --version >&2", b"42\n"),
        (
            "postgres",
            "pg_ctlcluster 15 main start && runuser -u postgres -- psql -Atc 'show server_encoding'"
            " && openssl x509 -noout -subject -in /etc/ssl/certs/ssl-cert-snakeoil.pem",
            b"UTF8\nsubject=CN = dev\n",
        ),
    ],
)
async def test_a_bundled_recipe_has_its_program_and_pytest(farm, name, script, output):
    async with farm.restore(await farm.snapshot(name)) as vm:
        result = await vm.exec(f"{script} && python3 -m pytest --version >&2", timeout=300)
    assert (result.exit_code, result.stdout) == (0, output), result.stderr
