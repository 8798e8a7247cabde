"""The agent's parsers. One that raised would let any program's packet end the agent."""

import struct

from hypothesis import given
from hypothesis import strategies as st

from envfarm.guest import dns, nat, packets

GUEST, SERVER = bytes([198, 18, 0, 2]), bytes([11, 0, 0, 2])
QUERY_HEADER = b"id\1\0\0\1" + bytes(6)
ports = st.integers(1, 65535)


def ipv4(kind, body):
    return struct.pack("!BBHIBBH", 0x45, 0, 20 + len(body), 0, 64, kind, 0) + GUEST + SERVER + body


def tcp(source, destination, sequence=0, flags=packets.SYN):
    return ipv4(packets.TCP, struct.pack("!HHIIBB6x", source, destination, sequence, 0, 80, flags))


def has_good_checksum(data):
    total = sum(word for (word,) in struct.iter_unpack("!H", data))
    while total > 0xFFFF:
        total = (total >> 16) + (total & 0xFFFF)
    return total == 0xFFFF


@given(st.sampled_from([packets.ICMP, packets.TCP, packets.UDP, 47]), st.binary(max_size=40))
def test_any_packet_is_dropped_or_gets_a_well_formed_reply(kind, body):
    if packets.protocol(packet := ipv4(kind, body)) is None:
        assert len(body) < (20 if kind == packets.TCP else 8)
    elif reply := packets.reset(packet) if kind == packets.TCP else packets.unreachable(packet):
        assert reply[12:20] == SERVER + GUEST and int.from_bytes(reply[2:4]) == len(reply)
        assert has_good_checksum(reply[:20])
        assert kind == packets.TCP or has_good_checksum(reply[20:])


def test_a_reset_acknowledges_the_syn_even_where_numbers_wrap():
    reply = packets.reset(tcp(5000, 80, sequence=2**32 - 1))
    assert struct.unpack("!HHIIxB", reply[20:34]) == (80, 5000, 0, 0, packets.RST | packets.ACK)


@given(st.lists(st.tuples(ports, ports.filter(lambda port: port != 9)), max_size=20, unique=True))
def test_the_agents_replies_find_their_own_connections(connections):
    table = nat.Nat()
    syns = [tcp(*pair) for pair in connections]
    arrived = [nat.translate(syn, table.add(syn, 9)) for syn in syns]
    for (source, destination), syn in zip(connections, arrived, strict=True):
        alias, agent = struct.unpack("!HH", syn[20:24])
        reply = tcp(agent, alias, flags=packets.SYN | packets.ACK)
        back = nat.translate(reply, table.find(packets.flow(reply)))
        assert agent == 9 and back[12:24] == SERVER + GUEST + struct.pack(
            "!HH", destination, source
        )


def test_old_connections_are_forgotten_and_one_that_reused_their_ports_is_not():
    table = nat.Nat()
    table.retire(old := table.add(tcp(5000, 80), 9))
    new = table.add(tcp(5000, 80, sequence=1), 9)
    for port in range(nat.MOST_RETIRED):
        table.retire(table.add(tcp(10_000 + port, 80), 9))
    assert (table.find(old.agent), table.find(old.program)) == (None, new)


@given(st.lists(st.from_regex(r"[A-Za-z0-9-]{1,63}", fullmatch=True), min_size=1, max_size=3))
def test_a_query_is_read_only_when_whole_and_its_answer_repeats_it(labels):
    question = b"".join(bytes([len(label)]) + label.encode() for label in labels) + b"\0\0\1\0\1"
    query = dns.parse_query(message := QUERY_HEADER + question)
    assert query.name == ".".join(labels).lower() and query.wants_address
    answer = query.answer(SERVER)
    assert answer.startswith(b"id\x81\x80\0\1\0\1\0\0\0\0" + question) and answer.endswith(SERVER)
    assert not any(dns.parse_query(message[:end]) for end in range(len(message)))


@given(st.lists(st.sampled_from([b"\0", b"\1", b"\xc0", b"\x3f" + b"a" * 63])).map(b"".join))
def test_no_query_gives_a_name_that_the_host_would_take_for_a_malformed_request(body):
    query = dns.parse_query(QUERY_HEADER + body + bytes(5))
    assert query is None or len(query.name) <= 253


def test_a_name_in_use_keeps_its_stand_in_while_the_others_are_forgotten():
    names = dns.StandIns()
    kept, dropped = names.address_of("kept"), names.address_of("dropped")
    for number in range(dns.MOST_NAMES):
        assert names.address_of(f"n{number}") not in (kept, dropped)
        assert names.address_of("kept") == kept
    assert (names.host_at(kept), names.host_at(dropped)) == ("kept", "198.19.0.2")
