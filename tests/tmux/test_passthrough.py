import pytest
from hypothesis import given
from hypothesis import strategies as st

from claude_restarter.tmux.passthrough import PassthroughRelay

OUTPUT = b"a\x1b[1m\x1b]9;one\x07\x1b]8;;link\x1b\\\x1bPtmux;\x1b\x1b]9;wrapped\x07\x1b\\\x1b]99;;two\x1b\\\x1b[m"
WRAPPED = b"\x1bPtmux;\x1b\x1b]9;one\x07\x1b\\\x1bPtmux;\x1b\x1b]99;;two\x1b\x1b\\\x1b\\"


@given(st.sets(st.integers(1, len(OUTPUT) - 1), max_size=40))
def test_each_sequence_is_wrapped_once_for_any_chunking(split_offsets):
    relay, offsets = PassthroughRelay(None, ""), sorted(split_offsets)
    chunks = [OUTPUT[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    assert b"".join(map(relay.extract_sequences, chunks)) == WRAPPED


def test_own_output_is_not_wrapped_again_when_read_bytewise():
    relay = PassthroughRelay(None, "")
    assert not any(relay.extract_sequences(bytes([byte])) for byte in WRAPPED)


@pytest.mark.parametrize(
    "body", [b"0;title", b"52;c;?", b"11;?", b"99;i=1:p=?;", b"1337;ReportCellSize", b"1337;File="]
)
def test_queries_images_and_sequences_that_tmux_handles_are_not_forwarded(body):
    assert PassthroughRelay(None, "").extract_sequences(b"\x1b]%s\x07" % body) == b""
