import re
from ipaddress import ip_network

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from envfarm.errors import InputError
from envfarm.formats.tasks import load_tasks
from envfarm.network_rules import parse_rule
from envfarm.task import Network
from support import ADD_TOML, ROOT, add_task_folder, envfarm

PIECES = [
    "a",
    "B",
    "*",
    ".",
    ":",
    "/",
    "[",
    "]",
    "%",
    "0",
    "10",
    "127",
    "256",
    "0x",
    "::",
    "\n",
    "K",
]


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        ("PyPI.org.", "pypi.org"),
        ("*.Example.com:0443", "*.example.com:443"),
        ("*:443", "*:443"),
        ("10.0.0.5/32", "10.0.0.5"),
        ("10.0.0.0/255.0.0.0:80", "10.0.0.0/8:80"),
        ("[FD00::0:1]", "fd00::1"),
        ("[fd00::/8]:80", "[fd00::/8]:80"),
    ],
)
def test_a_rule_is_kept_in_one_spelling(text, spelling):
    assert Network(setup=text).setup == [spelling]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(max_size=20))
@example("\N{KELVIN SIGN}.com")
def test_any_text_is_refused_in_one_line_or_has_a_spelling_that_means_the_same(text):
    try:
        rule = parse_rule(text)
    except ValueError as error:
        assert str(error).isprintable()
    else:
        assert text.isascii() and parse_rule(str(rule)) == rule


@given(st.ip_addresses(network="10.0.0.0/8") | st.ip_addresses(network="fd00::/8"), st.data())
def test_any_range_is_read_with_its_port(address, data):
    length = data.draw(st.integers(8, address.max_prefixlen))
    addresses, port = ip_network((address, length), strict=False), data.draw(st.integers(1, 65535))
    rule = parse_rule(f"{addresses}:{port}" if address.version == 4 else f"[{addresses}]:{port}")
    assert (rule.target, rule.port) == (addresses, port)
    assert parse_rule(str(rule)) == rule


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('setup = ["https://pypi.org/simple"]', "setup[0]: should be a host and not a URL; write"),
        ('setup = ["a.org", "a.org:http"]', "setup[1]: the port should be a number from 1 to"),
        ('setup = ["a.org:65536"]', "setup[0]: the port should be a number from 1 to 65535"),
        ('setup = [":443"]', "setup[0]: ':443' has no host; for that port on any host, write"),
        ('setup = ["a.*.org"]', "setup[0]: 'a.*.org' is not a host; write"),
        ('setup = ["a.org, b.org"]', "setup[0]: 'a.org, b.org' is not a host; write"),
        ('setup = ["127.1"]', "setup[0]: '127.1' is not a host"),
        ('setup = [""]', "setup[0]: '' is not a host"),
        ('rollout = ["localhost:80"]', "rollout[0]: 'localhost' is the VM itself; for the host"),
        ('rollout = ["127.0.0.1"]', "rollout[0]: '127.0.0.1' is the VM itself; for the host"),
        ('rollout = ["0.0.0.0/0"]', "rollout[0]: '0.0.0.0/0' is not a host; for open egress"),
        ('rollout = ["10.0.0.5/8"]', "rollout[0]: '10.0.0.5/8' is not the start of a range"),
        ('rollout = ["::ffff:10.0.0.5"]', "rollout[0]: '::ffff:10.0.0.5' should be a plain IPv4"),
        ('rollout = "open"', "rollout: 'open' would be the name of a host"),
        ("grading = true", 'grading: should be a list of hosts: "*" is open egress'),
        ("grading = [443]", "grading[0]: should be a valid string (got 443)"),
        ('rollouts = "*"', "rollouts: unknown key; did you mean 'rollout'?"),
    ],
)
def test_a_bad_rule_is_named_by_its_file_its_key_and_its_cause(tmp_path, line, message):
    folder = add_task_folder(tmp_path / "add", f"{ADD_TOML}[network]\n{line}")
    with pytest.raises(InputError, match=re.escape(f"task.toml: network.{message}")):
        load_tasks(str(folder))


@pytest.mark.heavy
def test_a_run_with_a_bad_rule_exits_with_2_before_it_boots(tmp_path):
    add_task_folder(tmp_path / "add", f'{ADD_TOML}[network]\nsetup = ["a.org:0"]')
    arguments = ["run", "--tasks", "add", "--policy", "noop"]
    result = envfarm(*arguments, cwd=tmp_path, ENVFARM_HOME=tmp_path / "home")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "add/task.toml: network.setup[0]: the port should be" in result.stderr
    assert not (tmp_path / "home").exists()


def test_the_manuals_rules_are_valid():
    page = (ROOT / "docs/network.md").read_text()
    rules = re.findall(r'`"([^"]+)"`', page)
    assert len(rules) > 5 and Network(setup=rules).setup == rules
