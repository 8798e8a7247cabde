"""What is wrong in a `[cluster]` table is refused before Ray starts."""

import pytest

from envfarm.config import RunConfig
from envfarm.errors import InputError
from envfarm.formats.config_file import load_config


@pytest.fixture
def load(tmp_path):
    def from_a_file_saved_on_windows(*lines):
        text = "\n".join(['tasks = "tasks"', 'policy = "oracle"', "[cluster]", *lines])
        (file := tmp_path / "my run.toml").write_text(text, "utf-8-sig", newline="\r\n")
        return load_config(RunConfig, file, []).cluster

    return from_a_file_saved_on_windows


def pool(resources):
    return 'address = "local"', "[[cluster.pools]]", 'name = "a"', f"resources = {{ {resources} }}"


@pytest.mark.parametrize("address", ["local", "127.0.0.1:1", "localhost:65535", "[::1]:6379"])
def test_addresses(load, address):
    assert load(f'address = "{address}"').address == address


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        *((each, "HOST:PORT") for each in ("auto", "LOCAL", "127.0.0.1", "ray://127.0.0.1:10001")),
        *((f"127.0.0.1:{port}", "from 1 to 65535") for port in (0, 65536)),
    ],
)
def test_bad_addresses(load, address, cause):
    with pytest.raises(InputError, match=rf"my run\.toml: cluster\.address: .*{cause}"):
        load(f'address = "{address}"')


@pytest.mark.parametrize("resources", ["GPU = 0.5", "GPU = 2", "CPU = 1.5", "eu = 0.0001"])
def test_resources_of_a_pool(load, resources):
    name, amount = resources.split(" = ")
    assert load(*pool(resources)).pools[0].resources == {name: float(amount)}


@pytest.mark.parametrize(
    ("resources", "cause"), [("GPU = 1.5", "GPU is 1.5"), ("eu = 0.00001", "at least 0.0001")]
)
def test_resources_that_ray_cannot_reserve(load, resources, cause):
    with pytest.raises(InputError, match=rf"cluster\.pools\[0\]\.resources: .*{cause}"):
        load(*pool(resources))
