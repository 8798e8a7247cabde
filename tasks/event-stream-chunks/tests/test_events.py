from events import iter_events

BODY = "data: café 🎉\r\ndata: 日本\r\n\r\n: ping\n\ndata: a\u2028b\x0cc\rd\r\r\n\n".encode()
EVENTS = ["café 🎉\n日本", "a\u2028b\x0cc\rd\r"]


def test_any_single_cut():
    for cut in range(len(BODY) + 1):
        assert list(iter_events([BODY[:cut], b"", BODY[cut:]])) == EVENTS, cut


def test_a_byte_at_a_time():
    assert list(iter_events(bytes([byte]) for byte in BODY)) == EVENTS


def test_an_unfinished_event_is_dropped():
    for tail in [b"data: x", b"data: x\n", b"data: x\r\n\r", b"data: \xe6\x97"]:
        assert list(iter_events([BODY, tail])) == EVENTS, tail


def test_events_do_not_wait_for_the_next_chunk():
    chunks = iter([b"data: 1\n", b"\ndata: 2\r\n\r\n", b"unread"])
    events = iter_events(chunks)
    assert [next(events), next(events)] == ["1", "2"]
    assert list(chunks) == [b"unread"]


def test_streams_are_independent():
    left = iter_events([b"data: 1\n\ndata: le", b"ft\n\n"])
    right = iter_events([b"data: 2\n\ndata: ri", b"ght\n\n"])
    assert list(zip(left, right, strict=True)) == [("1", "2"), ("left", "right")]
