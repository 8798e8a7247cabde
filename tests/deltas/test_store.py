"""Weights from a publisher, through a store, to readers that are on time, late or misled."""

import os

import pytest
import torch
from torch import nn

from deltas import servers
from deltas.publishing import nudge, publisher
from envfarm.config import Train
from envfarm.errors import InputError, PolicyError, TrainerError, WeightsRefused
from envfarm.inputs import validate
from envfarm.policy.learning import Feed
from envfarm.runs.weight_store import remove_store
from envfarm_trainer import store as stores
from envfarm_trainer.deltas.following import catch_up
from envfarm_trainer.store import Store
from envfarm_trainer.weights import Weights


def network(seed=0, width=32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, 32), nn.Linear(32, 32))


def bits(model, dtype=None):
    return [p.detach().to(dtype).view(torch.uint8).tolist() for p in model.parameters()]


class Trainer:
    def __init__(self, url, start=0, seed=0, **settings):
        self.model, self.version, self.history = network(seed), start, {}
        self.publisher = publisher(self.model, url, **settings)
        self._publish()

    def step(self, count=1, share=0.02):
        for _ in range(count):
            nudge(self.model, share)
            self.version += 1
            self._publish()

    def _publish(self):
        self.metrics = self.publisher.publish(self.version)
        self.history[self.version] = bits(self.model)


class Follower:
    def __init__(self, url, model=None):
        self.model, self.store = model or network(seed=9), Store(str(url))
        self.weights = Weights(self.model)

    def load(self, version):
        self.weights.swap(self.weights.stage(self.store, version))
        return bits(self.model)


def names(url):
    return [item.name.lstrip("0") for item in sorted(Store(str(url)).items())]


def damage(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    with servers.sftp(tmp_path / "server", monkeypatch) as server:
        yield server


@pytest.fixture(
    params=[
        "folder",
        pytest.param("sftp", marks=pytest.mark.heavy),
        pytest.param("s3", marks=pytest.mark.slow),
    ]
)
def url(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield str(tmp_path / "my [run]::1")
    elif request.param == "sftp":
        yield request.getfixturevalue("sftp").url
    else:
        with servers.s3(monkeypatch) as bucket:
            yield f"{bucket}/runs/one"


def test_readers_keep_up_skip_and_join_late_in_a_bounded_store(url):
    trainer, prompt, skipping = Trainer(url, full_every=3), Follower(url), Follower(url)
    full = trainer.metrics["publish_bytes"]
    for version in range(1, 8):
        trainer.step()
        assert prompt.load(version) == trainer.history[version]
        if version in (1, 7):
            assert skipping.load(version) == trainer.history[version]
    assert trainer.metrics["publish_bytes"] < full / 5
    assert names(url) == ["3.delta", "3.full", "4.delta", "5.delta", "6.delta", "6.full", "7.delta"]
    assert Follower(url).load(5) == trainer.history[5]
    for version in (2, 8):
        with pytest.raises(PolicyError, match=f"version {version}: .* does not hold it"):
            prompt.load(version)
    remove_store(url)
    assert not Store(url)._list()


def test_a_resumed_run_never_serves_what_the_killed_one_left(url):
    killed, stayed = Trainer(url, full_every=4), Follower(url)
    killed.step(4)
    stayed.load(3)
    resumed = Trainer(url, start=2, seed=1)
    with pytest.raises(PolicyError, match="does not hold it"):
        Follower(url).load(4)
    resumed.step(2)
    assert stayed.load(4) == Follower(url).load(4) == resumed.history[4] != killed.history[4]


def test_dense_updates_bring_full_versions_early_and_so_bound_the_store(tmp_path):
    trainer = Trainer(tmp_path)
    full = trainer.metrics["publish_bytes"]
    for _ in range(12):
        trainer.step(share=1)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 7 * full
    assert Follower(tmp_path).load(12) == trainer.history[12]


def test_a_refusal_leaves_the_weights_and_the_next_full_version_heals(tmp_path):
    trainer, follower = Trainer(tmp_path, full_every=4), Follower(tmp_path)
    follower.load(0)
    trainer.step(3)
    damage(tmp_path / "000002.delta")
    with pytest.raises(WeightsRefused, match=r"version 3: .*000002.delta: corrupt"):
        follower.load(3)
    assert bits(follower.model) == trainer.history[0]
    trainer.step(2)
    assert follower.load(5) == trainer.history[5]


def test_no_version_is_rebuilt_on_the_way_to_a_damaged_delta(tmp_path):
    Trainer(tmp_path, full_every=2).step(3)
    damage(tmp_path / "000003.delta")
    with pytest.raises(PolicyError, match=r"000003.delta: corrupt"):
        catch_up(Store(str(tmp_path)), (2, "held"), 3, lambda *_: pytest.fail("wasted work"))


def test_a_damaged_full_version_is_passed_over_for_the_one_before(tmp_path):
    trainer = Trainer(tmp_path, full_every=2)
    trainer.step(5)
    damage(tmp_path / "000004.full")
    assert Follower(tmp_path).load(5) == trainer.history[5]


def test_a_delta_of_another_run_is_refused_though_its_first_tensors_fit(tmp_path):
    Trainer(tmp_path / "ours").step()
    other = network()
    other[1].bias.data += 1
    theirs = publisher(other, tmp_path / "theirs")
    theirs.publish(0)
    nudge(other)
    theirs.publish(1)
    (tmp_path / "theirs/000001.delta").rename(tmp_path / "ours/000001.delta")
    follower = Follower(tmp_path / "ours")
    before = follower.load(0)
    with pytest.raises(PolicyError, match=r"another base: its tensor '1.bias' differs"):
        follower.load(1)
    assert bits(follower.model) == before
    with pytest.raises(PolicyError, match=r"another model, as tensor '0.weight' shows"):
        Follower(tmp_path / "ours", network(width=8)).load(0)


def test_a_version_without_its_marker_is_not_there(tmp_path):
    Trainer(tmp_path).step()
    (tmp_path / "000001.delta.ready").unlink()
    with pytest.raises(PolicyError, match="does not hold it"):
        Follower(tmp_path).load(1)


def test_only_changed_tensors_are_staged_in_the_policys_dtype(tmp_path):
    trainer = Trainer(tmp_path, feed=Feed("bfloat16"))
    follower = Follower(tmp_path, network(seed=9).bfloat16())
    follower.load(0)
    trainer.model[0].bias.data += 1
    trainer.step(2, share=0)
    staged = follower.weights.stage(follower.store, 2)
    assert [parameter for parameter, _ in staged.tensors] == [follower.model[0].bias]
    follower.weights.swap(staged)
    assert bits(follower.model) == bits(trainer.model, torch.bfloat16)


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_reads_all_weights_even_if_the_first_cannot_write(tmp_path, rank):
    def weights():
        yield from ((name, p.detach()) for name, p in network().named_parameters())
        ends.append(rank)

    ends, writer = [], publisher(None, tmp_path, rank=rank)
    writer._trainee.weights = weights
    writer.publish(0)
    assert bool(os.listdir(tmp_path)) == (rank == 0)
    (tmp_path / "000001.delta").mkdir()
    if rank:
        writer.publish(1)
    else:
        with pytest.raises(TrainerError, match=r"cannot publish version 1: .*Is a directory"):
            writer.publish(1)
    assert ends == [rank, rank]


@pytest.mark.heavy
def test_faults_of_a_remote_store_are_retried_and_an_outage_is_reported(sftp):
    trainer, follower = Trainer(sftp.url), Follower(sftp.url)
    follower.load(0)
    sftp.cuts = {"write": 2, "read": 2}
    trainer.step()
    assert follower.load(1) == trainer.history[1] and not any(sftp.cuts.values())
    sftp.garbles = 1
    trainer.step()
    assert follower.load(2) == trainer.history[2] and not sftp.garbles

    trainer.step()
    sftp.stop()
    with pytest.raises(PolicyError, match=f"version 3: the weight store {sftp.url} failed"):
        follower.load(3)
    with pytest.raises(InputError, match=r"train.weights.store: .*Unable to connect"):
        stores.check(sftp.url)
    sftp.start()
    assert follower.load(3) == trainer.history[3]
    sftp.cuts["write"] = 99
    with pytest.raises(TrainerError, match="cannot publish version 4"):
        trainer.step()
    assert names(sftp.url)[-1] == "3.delta"
    with pytest.raises(TrainerError, match="cannot publish version 4"):
        publisher(trainer.model, sftp.url).publish(4)  # As after a refusal.


@pytest.mark.parametrize(
    ("url", "cause"),
    [("s4://bucket", "Protocol not known: s4"), ("/dev/null/a", "Not a directory")],
)
def test_a_store_that_cannot_work_is_bad_input(url, cause):
    with pytest.raises(InputError, match=f"train.weights.store: .*{cause}"):
        stores.check(url)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (FileNotFoundError("The bucket does not exist"), "not found: The bucket does not exist"),
        (FileNotFoundError(2, "No such file", "/a"), "No such file: '/a'"),
        (FileNotFoundError(), "not found"),
        (PermissionError("Access Denied\nat line 3"), "Access Denied"),
        (KeyError("ETag"), "KeyError: 'ETag'"),
    ],
)
def test_a_refusal_is_told_in_words_and_not_by_its_class(monkeypatch, error, cause):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.makedirs", refuse)
    with pytest.raises(stores.StoreError) as raised:
        Store("memory://weights", waits=()).check()
    assert str(raised.value) == f"the weight store memory://weights failed: {cause}"


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/a",
        "s3://key:hun/ter2@bucket/a",
        "az://box/a?sig=hunter2",
        "simplecache::sftp://me:hunter2@host/a",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_shown(url):
    with pytest.raises(InputError, match=r"weights.store: .* cannot have a password") as raised:
        validate(Train, {"weights": {"store": url}}, "run.toml")
    assert "ter2" not in str(raised.value)


@pytest.mark.parametrize("url", ["sftp://me@host:22/a", "abfs://box@account/a", "/a:b@c?"])
def test_names_in_a_url_are_no_credentials(url):
    assert Train(weights={"store": url}).weights.store == url


def test_a_refusal_that_quotes_the_stores_key_is_reported_without_it(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("there is no key named the-stores-key")

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "the-stores-key")
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.ls", refuse)
    with pytest.raises(stores.StoreError, match=r"there is no key named \*\*\*$"):
        Store("memory://weights", waits=()).items()
