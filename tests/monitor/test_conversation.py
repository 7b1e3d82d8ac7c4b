import json
import tracemalloc
from datetime import UTC

import pytest

from claude_restarter.claude.transcript import RecordKind
from claude_restarter.monitor.conversation import ConversationTracker
from support.records import build_answer, build_limit, build_prompt


@pytest.fixture
def transcript_path(tmp_path):
    (tmp_path / "sessions").mkdir()
    (tmp_path / "sessions/7.json").write_text(json.dumps({"sessionId": "abc", "status": "idle"}))
    (tmp_path / "projects/-a").mkdir(parents=True)
    return tmp_path / "projects/-a/abc.jsonl"


@pytest.fixture
def read_transcript(tmp_path):
    tracker = ConversationTracker(str(tmp_path), 7, 0)
    return lambda: tracker.refresh_conversation(UTC).transcript


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_read_continues_from_previous_offset(transcript_path, read_transcript):
    assert read_transcript().last_record is RecordKind.NONE
    append_bytes(transcript_path, build_prompt(1) + build_answer(2) + build_limit(3)[:50])
    assert read_transcript().last_record is RecordKind.ANSWER
    with transcript_path.open("r+b") as file:  # Bytes before the offset are not read again.
        file.write(build_prompt(9))
    append_bytes(transcript_path, build_limit(3)[50:])
    assert (read_transcript().last_record, read_transcript().prompted_at) == (RecordKind.STOP, 1)


@pytest.mark.parametrize(
    "new_content", [build_answer(5), build_answer(5, "longer than before " * 99)], ids=["truncated", "replaced"]
)
def test_rewritten_file_is_read_from_start(transcript_path, read_transcript, new_content):
    append_bytes(transcript_path, build_prompt(1) + build_limit(2))
    assert read_transcript().last_record is RecordKind.STOP
    transcript_path.write_bytes(new_content)
    assert read_transcript().last_record is RecordKind.ANSWER


def test_new_conversation_resets_transcript(transcript_path, read_transcript, tmp_path):
    append_bytes(transcript_path, build_limit(2))
    assert read_transcript().stop
    (tmp_path / "sessions/7.json").write_text(json.dumps({"sessionId": "cleared"}))
    assert read_transcript().stop is None


@pytest.mark.parametrize("line_length", [3_000_000, 20_000_000])
def test_memory_use_is_bounded_for_oversized_lines(transcript_path, read_transcript, line_length):
    append_bytes(transcript_path, build_prompt(1, "x" * line_length) + build_limit(2))
    tracemalloc.start()
    assert read_transcript().stop.at == 2
    assert tracemalloc.get_traced_memory()[1] < 5_000_000
    tracemalloc.stop()
