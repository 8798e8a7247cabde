import pytest

from exports.samples import make_run


@pytest.fixture
def run_of(tmp_path):
    def make(*groups, **settings):
        make_run(tmp_path / "run", *groups, **settings).finish("finished")
        return tmp_path / "run"

    return make
