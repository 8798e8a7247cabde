"""The SDK: tasks written in Python, their sets, and the way to folders and back."""

import ast
import inspect
import itertools
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm import InputError, Task, TaskSet
from envfarm.files import DIRECTORY, File
from envfarm.formats import shelves
from envfarm.grading.loading import graders_of
from envfarm_graders.pytest import Pytest
from support import ADD_TOML, ROOT, add_task, add_task_folder, write_files

HELD = ["t25", "t27", "t28"]


def numbered(count, **fields):
    return TaskSet.generate(lambda n, _: add_task(name=f"t{n}", **fields), count)


def names(tasks):
    return [task.name for task in tasks]


def test_a_generated_task_depends_only_on_its_number_and_the_seed():
    def make(number, random):
        made.append(number)
        return add_task(name=f"t{number}", instruction=f"Add {random.random()}.")

    made = []
    large = TaskSet.generate(make, 1_000_000, seed=1)
    assert len(large) == 1_000_000 and made == []
    assert large[7] == TaskSet.generate(make, 8, seed=1)[-1] != TaskSet.generate(make, 8)[7]
    assert made == [7, 7, 7]


def test_an_endless_iterator_is_read_only_as_far_as_is_needed():
    tags = itertools.cycle([["even"], ["odd"]])
    endless = TaskSet(add_task(name=f"t{n}", tags=next(tags)) for n in itertools.count())
    assert names(endless.tagged("odd")[:3]) == ["t1", "t3", "t5"]
    assert repr(endless) == "<TaskSet of 6 or more>"


def test_a_long_iterator_is_read_back_from_disk_in_any_order(monkeypatch):
    monkeypatch.setattr(shelves, "_KEPT_IN_MEMORY", 2)
    tasks = list(numbered(6, workspace={"blob": b"\xff"}))
    assert list(TaskSet(iter(tasks))[::-1]) == tasks[::-1]


def test_an_iterator_that_failed_never_passes_for_a_shorter_one():
    tasks = TaskSet(add_task(name=f"t{1 // n}") for n in (1, 0))
    for _ in range(2):
        with pytest.raises(InputError, match="ZeroDivisionError"):
            len(tasks)


bounds = st.none() | st.integers(-8, 8)


@settings(max_examples=60)
@given(st.integers(0, 3), bounds, bounds, st.none() | st.sampled_from([-2, -1, 1, 2]))
def test_sets_add_and_slice_as_lists_do(count, start, stop, step):
    first, second = list(numbered(count)), [add_task(name="a"), add_task(name="b")]
    joined = TaskSet(iter(first)).where(lambda task: True) + TaskSet() + iter(second)
    assert list(joined[start:stop:step]) == (first + second)[start:stop:step]
    with pytest.raises(IndexError):
        joined[count + 2]


def test_tags_select_and_duplicates_go():
    tags = {"a": ["node", "easy"], "b": ["node"], "c": []}
    tasks = TaskSet(add_task(name=name, tags=tags[name]) for name in tags)
    assert names(tasks.tagged("node", "!easy")) == ["b"]
    assert names(tasks.distinct()) == ["a"]


def test_a_split_is_a_partition_that_never_changes():
    train, heldout = numbered(40).split(0.2)
    assert names(heldout) == HELD
    assert sorted(names(train) + names(heldout)) == sorted(names(numbered(40)))
    assert set(HELD) == set(names(numbered(400)[::-1].split(0.2)[1])) & set(names(numbered(40)))
    assert set(HELD) < set(names(numbered(40).split(0.5)[1]))


def test_a_split_by_a_tag_keeps_its_tasks_together():
    tasks = TaskSet(add_task(name=f"t{n}", tags=["x", f"repo:{n % 9}"]) for n in range(45))
    train, heldout = ({task.tags[1] for task in side} for side in tasks.split(0.4, by="repo"))
    assert train and heldout and not train & heldout
    with pytest.raises(InputError, match="'t0': tags: has no 'team:VALUE'"):
        len(tasks.split(0.4, by="team")[0])


contents = st.one_of(
    st.binary(max_size=8),
    st.sampled_from([b"#!/bin/sh\r\nls\r\n", b"\xef\xbb\xbf#!/bin/sh\n", DIRECTORY]),
    st.builds(File, data=st.binary(max_size=4), mode=st.just(0o755)),
    st.just(File(data=b"a", kind="symlink", mode=0o777)),
)
file_trees = st.dictionaries(st.sampled_from(["run.sh", "d/é t", "d/e/f", ".hid"]), contents)
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)


@settings(max_examples=40)
@given(file_trees, file_trees, texts, st.sampled_from(["tasks", "tasks.jsonl"]))
def test_a_saved_task_loads_as_itself(tmp_path_factory, workspace, tests, text, name):
    service = {"name": "web", "command": "serve", "ready": "true"}
    settings = {"env": {"A": text}, "services": [service], "network": {"setup": "*"}, "cpus": 2}
    settings["instruction"] = f"{text}Add.\r\n"
    task = add_task(name="ma tâche", workspace=workspace, tests=tests, **settings)
    TaskSet([task]).save(path := tmp_path_factory.mktemp("saved") / name)
    assert list(TaskSet.load(path)) == [task]


def test_the_bundled_tasks_survive_python_and_a_new_folder(tmp_path):
    bundled = TaskSet.load(ROOT / "tasks")
    TaskSet(Task(**dict(task) | {"graders": graders_of(task)}) for task in bundled).save(tmp_path)
    for old, new in zip(bundled, TaskSet.load(tmp_path), strict=True):
        assert graders_of(new) == graders_of(old)
        assert new.model_copy(update={"graders": old.graders, "image": old.image}) == old


def test_a_saved_folder_has_its_image_and_its_grader(tmp_path):
    plugin = "from envfarm import Grader\nclass Mine(Grader):\n    async def grade(self, a): ...\n"
    files = {"env/Dockerfile": "FROM envfarm/python\nCOPY a /a\n", "env/a": "", "mine.py": plugin}
    old = write_files(tmp_path / "old", files)
    task = add_task({"type": f"{old}/mine.py:Mine"}, image=f"{old}/env/Dockerfile")
    TaskSet([add_task(*graders_of(task), image=task.image)]).save(tmp_path / "new")
    shutil.rmtree(old)
    [saved] = TaskSet.load(tmp_path / "new")
    assert saved.image == f"{tmp_path}/new/add/image/Dockerfile"
    assert (tmp_path / "new/add/image/a").exists()
    assert type(graders_of(saved)[0]).__name__ == "Mine"


def test_a_grader_object_stands_for_its_table():
    assert add_task(Pytest(weight=2)) == add_task({"type": "pytest", "weight": 2})


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (add_task(name="kept"), "kept: already exists"),
        (add_task(name="../up"), "cannot be the name"),
        (add_task(workspace={"a": File(data=b"/etc", kind="symlink")}), "workspace/a: a folder"),
        (add_task({"type": "cases", "cases": [{"expect": None}]}), "graders: .* as JSONL"),
    ],
)
def test_what_a_folder_cannot_hold_is_refused_and_leaves_nothing(tmp_path, task, message):
    add_task_folder(tmp_path / "kept")
    with pytest.raises(InputError, match=message):
        TaskSet([task]).save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
    assert (tmp_path / "kept/task.toml").read_text() == ADD_TOML


def test_what_jsonl_cannot_hold_is_refused_and_leaves_nothing(tmp_path):
    task = add_task({"type": "cases", "cases": [{"expect": float("inf")}]})
    with pytest.raises(InputError, match="task 'add': graders: Out of range"):
        TaskSet([task]).save(tmp_path / "tasks.jsonl")
    assert not list(tmp_path.iterdir())


def test_the_order_of_keys_makes_no_task_distinct():
    tasks = TaskSet(add_task(name=keys, env=dict.fromkeys(keys, "1")) for keys in ("AB", "BA", "A"))
    assert names(tasks.distinct()) == ["AB", "A"]


def test_rows_outlast_a_replaced_file_but_not_an_edited_one(tmp_path):
    numbered(3).save(path := tmp_path / "tasks.jsonl")
    tasks = TaskSet.load(path)
    moved = path.rename(tmp_path / "moved.jsonl")
    assert tasks[1].name == "t1"
    moved.write_text("{}")
    with pytest.raises(InputError, match="was edited"):
        tasks[2]


def test_the_typed_signature_has_every_field():
    nodes = ast.walk(ast.parse(inspect.getsource(Task)))
    [init] = (node for node in nodes if getattr(node, "name", "") == "__init__")
    assert {argument.arg for argument in init.args.kwonlyargs} == Task.model_fields.keys()
