"""The decisions alone. No address here is ever connected to."""

from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.farm.firewall import Firewall, Zone, parse_address, zone_of

PUBLIC = ip_address("11.0.0.2")
INSIDE = [
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
    *("172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
]
inside_ipv4 = st.one_of(st.ip_addresses(network=block) for block in INSIDE)
inside = st.one_of(
    inside_ipv4,
    *(st.ip_addresses(network=block) for block in ("::/96", "fc00::/7", "fe80::/9", "2002::/16")),
    *(
        inside_ipv4.map(f"{prefix}{{}}".format).map(ip_address)
        for prefix in ("::ffff:", "64:ff9b::")
    ),
)


def allows(rule, address, zone=None, name=None, port=80):
    address = parse_address(str(address))
    return Firewall([rule]).allows(name, address, zone or zone_of(address), port)


@given(inside, st.sampled_from(["*", "*.test", "a.test"]), st.sampled_from(["a.test", None]))
def test_no_name_or_wildcard_opens_an_address_that_is_not_global(address, rule, name):
    assert allows(rule, PUBLIC, name="a.test")
    assert not allows(rule, address, name=name)


@pytest.mark.parametrize(
    ("rule", "yes", "no"),
    [
        ("a.test", ["a.test"], ["b.a.test", "ba.test", "a.test.evil"]),
        ("*.a.test", ["b.a.test", "c.b.a.test"], ["a.test", "ba.test"]),
        ("*.internal", ["a.internal"], ["host.internal"]),
        ("*", ["a.test", "a"], ["host.internal"]),
        ("11.0.0.0/8", [], ["a.test"]),
    ],
)
def test_only_names_that_a_rule_matches_are_looked_up(rule, yes, no):
    assert [name for name in yes + no if Firewall([rule]).may_look_up(name, None)] == yes


@pytest.mark.parametrize("target", ["*", "*.test", "a.test", "11.0.0.0/8"])
def test_a_port_narrows_any_rule(target):
    opened = [p for p in (None, 80, 443) if allows(f"{target}:443", PUBLIC, name="a.test", port=p)]
    assert opened == [None, 443]


def test_a_port_of_one_rule_does_not_widen_another():
    firewall = Firewall(["a.test:80", "b.test:443"])
    assert not firewall.allows("a.test", PUBLIC, Zone.GLOBAL, 443)


@pytest.mark.parametrize(
    ("address", "zone", "naming", "too_wide"),
    [
        ("10.0.0.1", Zone.HOST, "10.0.0.1", "10.0.0.0/31"),
        ("169.254.77.2", None, "169.254.77.0/24", "169.0.0.0/8"),
        ("fe80::2", None, "fe80::/64", "fe00::/8"),
    ],
)
def test_a_range_does_not_name_what_happens_to_lie_in_it(address, zone, naming, too_wide):
    assert allows(naming, address, zone) and not allows(too_wide, address, zone)


def test_no_range_opens_loopback_or_multicast():
    assert allows("126.0.0.0/7", "126.0.0.1") and not allows("126.0.0.0/7", "127.0.0.1")
    assert not allows("224.0.0.1", "224.0.0.1")
