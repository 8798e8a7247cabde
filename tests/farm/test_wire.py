"""The frame codec, and the host's distrust of what a guest sends."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.farm.channel import Channel
from envfarm.guest import protocol
from envfarm.guest.commands import Capture

headers = st.dictionaries(st.text(), st.none() | st.integers() | st.text(st.characters()))


@given(st.integers(0, 2**32 - 1), headers, st.binary())
def test_a_frame_round_trips(call_id, header, payload):
    frame = protocol.encode(call_id, header, payload)
    got_id, header_size, payload_size = protocol.decode_prefix(frame[: protocol.PREFIX.size])
    body = frame[protocol.PREFIX.size :]
    assert (got_id, payload_size, body[header_size:]) == (call_id, len(payload), payload)
    assert protocol.decode_header(body[:header_size]) == header


@given(st.lists(st.binary(max_size=40)), st.integers(0, 60))
def test_captured_output_is_its_start_and_end_however_it_arrives(pieces, limit):
    capture, whole = Capture(limit), b"".join(pieces)
    for piece in pieces:
        capture.add(piece)
    cut = len(whole) - limit
    note = b"\n[... %d bytes cut ...]\n" % cut
    expected = whole[: limit // 2] + note + whole[limit // 2 + cut :] if cut > 0 else whole
    assert capture.finish() == expected


def raw(call_id, header):
    return protocol.PREFIX.pack(call_id, len(header), 0) + header


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (raw(7, b"{}"), "answers no call"),
        (protocol.PREFIX.pack(1, 2, 2**31), "over the limit"),
        (raw(1, b"[]"), "not an object"),
        (raw(1, b"\xff"), "malformed"),
        (raw(1, b"[" * 50_000), "nested too deeply"),
        (raw(1, b"{}")[:-1], "closed"),
    ],
    ids=["stray reply", "huge", "not an object", "not text", "deep", "cut off"],
)
async def test_a_bad_frame_breaks_the_channel(sent, complaint, monkeypatch):
    monkeypatch.setattr(Channel, "_new_id", lambda self: 1)
    near, far = socket.socketpair()
    await (channel := Channel()).attach(near)
    _, reply = channel.send({"op": "read"})
    with far:
        far.sendall(sent)
        far.shutdown(socket.SHUT_WR)
        assert await reply is None
    assert complaint in channel.broken


async def test_a_guest_cannot_answer_a_call_that_it_has_not_read():
    near, far = socket.socketpair()
    await (channel := Channel()).attach(near)
    seen, _ = channel.send({"op": "ping"})
    _, unread = channel.send({"op": "send"}, bytes(1 << 20))
    with far:
        far.sendall(raw((seen + 1) % 2**32, b"{}"))
        assert await unread is None and "answers no call" in channel.broken


@given(st.lists(st.tuples(headers, st.binary()), max_size=5), st.integers(1, 50), st.randoms())
async def test_replies_reach_their_calls_in_any_order_and_in_any_pieces(replies, size, random):
    near, far = socket.socketpair()
    await (channel := Channel()).attach(near)
    calls = [channel.send({"op": "read"}) for _ in replies]
    frames = [protocol.encode(id_, *reply) for (id_, _), reply in zip(calls, replies, strict=True)]
    stream, received = b"".join(random.sample(frames, len(frames))), bytearray()
    for start in range(0, len(stream), size):
        received += stream[start : start + size]
        channel.take_replies(received)
    assert [pending.result() for _, pending in calls] == replies and not received
    channel.detach()
    far.close()
