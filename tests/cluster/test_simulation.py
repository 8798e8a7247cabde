"""The capacity simulation, at a small size. CPU time is free here, so load changes no result."""

import time

import pytest

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.run import simulate
from benchmarks.simulation.scenario import Scenario
from envfarm.runs import writer

SMALL = Scenario(
    hosts=4,
    concurrency=8,
    group_size=4,
    groups_per_host=2,
    steps=4,
    max_staleness=2,
    tokens=10,
    median_seconds=9,
    limit_seconds=36,
    join_seconds=1,
    host_life_seconds=160,
    replacement_seconds=5,
    train_seconds=3,
    swap_seconds=1,
    cpu_factor=0,
)


@pytest.mark.parametrize("packs", [True, False])
def test_a_burst_outlives_its_hosts_and_trains_on_each_group_once(tmp_path, packs):
    result = simulate(SMALL.model_copy(update={"packs": packs}), tmp_path / "run")
    assert (result.episodes, result.faults) == (4 * 2 * 4 * 4, 0)
    assert result.hosts_lost > 0 and result.groups_run_again > 0
    assert result.peak_vms == SMALL.vms
    assert SMALL.boot_seconds < result.full_seconds < SMALL.boot_seconds + 3
    assert result.staleness_max == SMALL.max_staleness
    assert 0 < result.utilisation < result.utilisation_with_work <= 1


@pytest.mark.parametrize("copies", [0, 2])
def test_a_group_that_is_lost_or_recorded_twice_is_noticed(tmp_path, monkeypatch, copies):
    append_rows = writer.append_rows

    def append_wrongly(path, rows):
        rows = list(rows)
        is_hit = rows[0].get("group") == "train-00002-0003"
        append_rows(path, rows * (copies if is_hit else 1))

    monkeypatch.setattr(writer, "append_rows", append_wrongly)
    assert simulate(SMALL, tmp_path / "run").faults == SMALL.group_size


def test_the_clock_charges_the_controllers_work_and_no_one_elses():
    def compute():
        until = time.thread_time() + 0.05
        while time.thread_time() < until:
            pass

    clock = Clock(cpu_factor=2)
    with clock.elsewhere():
        paused = clock.now()
        compute()
        assert clock.now() == paused
    compute()
    assert clock.now() >= paused + 0.1
