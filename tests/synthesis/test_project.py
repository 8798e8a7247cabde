"""Reading a repository: what is hidden, what is left out, and what it needs."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.authoring.synthesis.assembly import image_of, intact_task
from envfarm.authoring.synthesis.metadata import read_metadata
from envfarm.authoring.synthesis.project import Project
from envfarm.authoring.synthesis.pytest_config import PytestConfig
from envfarm.authoring.synthesis.reverting import reverted
from envfarm.authoring.synthesis.settings import Settings
from envfarm.errors import InputError
from envfarm.farm.provision import needs_own_snapshot
from envfarm.files import File
from support import write_files
from synthesis.sample import FILES, NUMBERS, git, make_checkout

SMALLEST = {"calc.py": "def one():\n    return 1\n", "test_calc.py": "def test_one(): ...\n"}


def tree(files):
    return {path: File(data=text) for path, text in files.items()}


def test_the_workspace_has_no_test_no_history_and_no_second_copy(tmp_path):
    project = Project.read(make_checkout(tmp_path))
    assert sorted(project.workspace) == [
        "docs/[an] example.txt",
        "odds_and_ends-1.2.dist-info/METADATA",
        "pyproject.toml",
        *(f"src/odds/{name}.py" for name in ("__init__", "numbers", "words")),
    ]
    assert project.layout.test_files == ["src/odds/test_words.py", "tests/test_numbers.py"]
    assert {"tests/data/top.txt", ".envfarm/root_conftest.py"} < project.tests.keys()


def test_an_unpacked_folder_loses_its_builds_environments_and_links_out(tmp_path):
    copies = ("build/lib/calc.py", "__pycache__/calc.pyc", "calc.py.orig", "env/lib/calc.py")
    marks = ("env/pyvenv.cfg", "out/synthesis.jsonl", "out/a/solution/calc.py", ".env")
    root = write_files(tmp_path / "repo", SMALLEST | dict.fromkeys(copies + marks, "x"))
    write_files(root, {"docs/a_test_as_an_example.txt": SMALLEST["test_calc.py"]})
    (root / "outside").symlink_to(write_files(tmp_path, {"secret": "x"}) / "secret")
    os.mkfifo(root / "pipe")
    assert list(Project.read(root).workspace) == ["calc.py"]


def test_the_config_of_a_checkout_starts_no_program(tmp_path):
    root, marker = make_checkout(tmp_path / "repo"), tmp_path / "ran"
    write_files(root, {".gitattributes": "*.py diff=mine merge=mine filter=mine\n"})
    for key in ("core.fsmonitor", "core.pager", "diff.mine.textconv", "filter.mine.clean"):
        git(root, "config", key, f"touch {marker}; cat")
    assert [list(draft.make().files) for draft in reverted(Project.read(root))] == [
        ["src/odds/numbers.py"]
    ]
    assert not marker.exists()


@pytest.mark.parametrize(
    ("folder", "is_shared", "trimmed"), [("docs", True, 101), ("pack", False, 0)]
)
def test_a_large_repository_is_trimmed_to_one_snapshot_unless_its_packages_are_too_large(
    tmp_path, folder, is_shared, trimmed
):
    many = {f"{folder}/page{number}.py": "" for number in range(600)}
    project = Project.read(write_files(tmp_path, SMALLEST | many))
    assert (project.shares_a_snapshot, project.trimmed) == (is_shared, trimmed)
    assert "calc.py" in project.workspace
    assert needs_own_snapshot(intact_task(project, ["python"], tmp_path / "-")) != is_shared


@pytest.mark.parametrize(
    "files",
    [
        {
            "pyproject.toml": """[project]
name = "me"
dependencies = ["Alpha>=1", "old; python_version < '3.8'"]
optional-dependencies = {test = ["pytest", "pytest-cov", "me[more]"], more = ["beta"], x = ["y"]}
"""
        },
        {
            "PKG-INFO": "Name: me\nRequires-Dist: alpha>=1\nRequires-Dist: beta; extra == 'tests'\n"
            "Requires-Dist: sphinx; extra == 'docs'\n"
        },
        {
            "setup.cfg": "\ufeff[options]\r\ninstall_requires =\r\n  alpha>=1\r\n"
            "[options.extras_require]\r\ntesting =\r\n  beta\r\n  flake8\r\n"
        },
        {
            "setup.py": "import os; os.abort()\nNEEDS = ['alpha>=1']\n"
            "setup(name='me', version=find(), install_requires=NEEDS, tests_require=['beta'])"
        },
        {
            "requirements.txt": "alpha>=1  # why\n-e .\nme @ https://example.org/me.zip\n",
            "tests/requirements.txt": "-r ../requirements.txt\n\nbeta\n",
        },
    ],
    ids=lambda files: next(iter(files)),
)
def test_requirements_are_read_from_each_kind_of_metadata(files):
    assert read_metadata(tree(files)).requirements() == ["alpha>=1", "beta"]


@given(
    st.sampled_from(["pyproject.toml", "setup.cfg", "setup.py", "PKG-INFO", "requirements.txt"]),
    st.lists(
        st.sampled_from(
            [
                *("[project]", "[tool.poetry]", "[tool.pytest]", "[tool:pytest]", "[options]"),
                *("project = 1", "name = []", "dependencies = 3", "group = {a = 1}", "addopts = '"),
                *("setup(extras_require={1: 2})", "a; os_name ~= 'x'", "Requires-Dist: ("),
            ]
        )
        | st.text(max_size=8),
        max_size=4,
    ),
)
def test_any_metadata_is_read_or_refused_by_name(name, lines):
    files = tree({name: "\n".join(lines)})
    try:
        assert all(line.isprintable() for line in read_metadata(files).requirements())
        assert PytestConfig.of(files).to_ini().startswith("[pytest]\n")
    except InputError as error:
        assert str(error).startswith((name, "pytest's config"))


def test_pytests_config_keeps_what_chooses_tests_and_drops_what_needs_a_tool():
    text = """[tool:pytest]
addopts = -x --cov me -m "not slow" -p no:warnings -p mine --import-mode=importlib -n 4
required_plugins = pytest-cov
filterwarnings =
    error
    ignore::me.Notice
    ignore::DeprecationWarning
"""
    assert PytestConfig.of(tree({"setup.cfg": text})).to_ini() == (
        "[pytest]\naddopts = -m 'not slow' -p no:warnings --import-mode=importlib\n"
        "filterwarnings = ignore::DeprecationWarning\n"
    )


def test_flags_add_to_the_requirements_or_replace_them_and_never_add_the_project(tmp_path):
    metadata = {"pyproject.toml": "[project]\nname = 'my_calc'\ndependencies = ['a>=2', 'b']\n"}
    project = Project.read(write_files(tmp_path, SMALLEST | metadata))

    def image(**flags):
        return image_of(project, Settings(tmp_path, tmp_path, **flags))

    assert image(pip=("A==1", "c")) == ["python", "A==1", "b", "c"]
    assert image(image="python", pip=("c",)) == ["python", "c"]
    with pytest.raises(InputError, match="would put the correct code in the image"):
        image(pip=("My-Calc",))


def test_files_saved_on_windows_give_the_same_project(tmp_path):
    saved = {path: "\ufeff" + text.replace("\n", "\r\n") for path, text in FILES.items()}
    clean = Project.read(write_files(tmp_path / "clean", FILES))
    windows = Project.read(write_files(tmp_path / "mon dépôt", saved | {".DS_Store": "x"}))
    assert (windows.name, windows.layout) == (clean.name, clean.layout)
    assert windows.functions == clean.functions
    assert windows.tests["pytest.ini"] == clean.tests["pytest.ini"]
    assert clean.workspace["src/odds/numbers.py"].data == NUMBERS.encode()
