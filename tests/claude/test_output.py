import json
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from claude_restarter.claude.output import (
    MAX_REPORT_BYTES,
    JsonFilter,
    StreamFilter,
    TextFilter,
    encode_event,
    find_event_spans,
)
from support.records import BANNER


def encode_lines(*events):
    return b"".join(json.dumps(event).encode() + b"\n" for event in events)


INIT = {"type": "system", "subtype": "init", "session_id": "abc"}
ASSISTANT = {"type": "assistant", "message": {"content": BANNER}}
REJECTED = {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": 500}}
ALLOWED = {"type": "rate_limit_event", "rate_limit_info": {"status": "allowed", "overageStatus": "rejected"}}
FAILED = {"type": "result", "is_error": True, "result": BANNER, "session_id": "abc", "usage": {"a": {"b": 1}}}
QUOTED = FAILED | {"is_error": False}


def run_filter(output, data, chunk_size=1 << 16):
    return (
        b"".join(output.feed(data[offset : offset + chunk_size]) for offset in range(0, len(data), chunk_size))
        + output.finish()
    )


@given(st.integers(1, 400))
def test_stream_withholds_stop_for_any_chunk_size(chunk_size):
    stream, stop = StreamFilter(), encode_lines(REJECTED, ASSISTANT | {"error": "rate_limit"}, FAILED)
    assert run_filter(stream, encode_lines(INIT, ASSISTANT) + stop, chunk_size) == encode_lines(INIT, ASSISTANT)
    assert (stream.withheld, stream.conversation_id, stream.find_stop(False, 0, UTC).resets_at) == (stop, "abc", 500)


@pytest.mark.parametrize(
    "data",
    [
        encode_lines(INIT, ALLOWED, ASSISTANT, QUOTED),
        encode_lines(INIT, REJECTED, ASSISTANT, QUOTED),
        encode_lines(INIT, ASSISTANT | {"error": "rate_limit", "parent_tool_use_id": "t"}, QUOTED),
        encode_lines(INIT, {"text": "x" * 3 * MAX_REPORT_BYTES}, QUOTED),
        encode_lines(INIT, QUOTED, INIT, ASSISTANT, QUOTED, {"type": "prompt_suggestion"}),
        encode_lines(INIT, QUOTED, {"text": "x" * 3 * MAX_REPORT_BYTES}, QUOTED),
        b'not "result" JSON\r\n\xff\n["result"]\nno newline',
    ],
    ids=["allowed", "overage", "subagent error", "long line", "two results", "long line after result", "not JSON"],
)
def test_stream_without_stop_is_forwarded_unchanged(data):
    stream = StreamFilter()
    assert run_filter(stream, data) + stream.withheld == data
    assert stream.find_stop(False, 0, UTC) is None


@pytest.mark.parametrize(
    ("filter_class", "data", "has_failed", "is_stop"),
    [
        (TextFilter, BANNER.encode(), True, True),
        (TextFilter, BANNER.encode(), False, False),
        (TextFilter, b"Error: something else", True, False),
        (JsonFilter, encode_lines(FAILED), False, True),
        (JsonFilter, json.dumps(FAILED, indent=2).encode(), True, True),
        (JsonFilter, encode_lines([{"text": "x" * 3 * MAX_REPORT_BYTES}, FAILED]), True, True),
        (JsonFilter, encode_lines(QUOTED), False, False),
    ],
    ids=range(7),
)
def test_buffering_filter_detects_stop_only_on_failure(filter_class, data, has_failed, is_stop):
    output = filter_class()
    run_filter(output, data)
    assert (output.find_stop(has_failed, 0, UTC) is not None) is is_stop


def test_aggregated_stream_forwards_no_result_of_any_size():
    stream = StreamFilter(is_resumed=True, is_aggregated=True)
    long_result = QUOTED | {"permission_denials": ["x" * 3 * MAX_REPORT_BYTES]}
    assert run_filter(stream, encode_lines(INIT, ASSISTANT, long_result, INIT, ASSISTANT, QUOTED)) == encode_lines(
        ASSISTANT, INIT, ASSISTANT
    )
    assert stream.results == [long_result, QUOTED]


@given(st.lists(st.dictionaries(st.text('{}"\\a'), st.text('{}"\\\n') | st.just({"a": {}}))), st.integers(1, 9))
def test_event_spans_are_found_for_any_chunk_size(events, chunk_size):
    data = b'a "wrapper} says\n' + json.dumps(events).encode()
    spans = find_event_spans(data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size))
    assert [json.loads(data[start:end]) for start, end in spans] == events


def test_lone_surrogate_round_trips_through_encode_event():
    assert json.loads(encode_event({"result": "é \ud83d"})) == {"result": "é \ud83d"}
