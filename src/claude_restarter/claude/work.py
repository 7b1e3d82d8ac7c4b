"""What the end of a transcript says of the work: the last answer, the files that were changed, and the denied calls.

Only the lines that contain a marker are parsed, so the cost is that of a search.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from claude_restarter.claude.messages import MALFORMED_RECORD_ERRORS, get_content_text

MAX_RECORD_COUNT = 10_000  # For each marker. The latest are read.
QUESTION_LINE_COUNT = 6
MAX_ANSWER_LENGTH = 2000
_PATH_KEYS_BY_TOOL = {
    "Write": "file_path",
    "Edit": "file_path",
    "MultiEdit": "file_path",
    "NotebookEdit": "notebook_path",
}
_PATH_MARKER = b'_path"'
_PAIR_DISTANCE_BYTES = 1 << 20  # A call and its result are less far apart.


def find_last_answer(data: bytes, until: float = math.inf) -> str | None:
    """Return the end of the model's last text in `data`, up to the Unix time `until`. An API error is none."""
    for record, _, _ in _iterate_records(data, b'"assistant"', 0, until):
        with suppress(*MALFORMED_RECORD_ERRORS):
            message = record["message"]
            is_own = not (record.get("isSidechain") or record.get("isApiErrorMessage"))
            is_answer = record["type"] == "assistant" and is_own and message.get("model") != "<synthetic>"
            if is_answer and (text := get_content_text(message["content"]).strip()):
                return text[-MAX_ANSWER_LENGTH:]
    return None


def has_question(answer: str | None) -> bool:
    """Return whether one of the last lines of `answer` is a question, which a list of choices may follow."""
    lines = [line.rstrip("*_`) ") for line in (answer or "").splitlines() if line.strip()]
    return any(line.endswith(("?", "？")) for line in lines[-QUESTION_LINE_COUNT:])


def find_working_directory(data: bytes) -> str | None:
    """Return the directory of the last record in `data` that names one."""
    directories = (record.get("cwd") for record, _, _ in _iterate_records(data, b'"cwd"'))
    return next((each for each in directories if isinstance(each, str)), None)


def list_changed_files(data: bytes, since: float, until: float) -> list[str]:
    """Return the paths that a tool call has written without an error between the Unix times `since` and `until`."""
    changed_paths: dict[str, None] = {}
    for record, _, end in _iterate_records(data, _PATH_MARKER, since, until):
        with suppress(*MALFORMED_RECORD_ERRORS):
            for block in record["message"]["content"]:
                key = _PATH_KEYS_BY_TOOL.get(block.get("name"))
                if key and (path := str(block["input"][key])) not in changed_paths and _has_succeeded(data, block, end):
                    changed_paths[path] = None
    return list(changed_paths)


def list_denied_tools(data: bytes, since: float, until: float) -> list[str]:
    """Return the tool's name for each call that was denied between the Unix times `since` and `until`."""
    names = []
    for record, start, _ in _iterate_records(data, b'"toolDenialKind"', since, until):
        with suppress(*MALFORMED_RECORD_ERRORS):
            for block in record["message"]["content"] if record["toolDenialKind"] else ():
                call_id = block["tool_use_id"]
                call = _find_block(data, "id", call_id, max(0, start - _PAIR_DISTANCE_BYTES), start)
                names.append(str(call["name"]) if call else "a tool")
    return names


def is_covered(data: bytes, is_whole: bool, since: float) -> bool:
    """Return whether the lists for `data`, the whole transcript or its end, reach back to the Unix time `since`."""
    position = data.find(b'"timestamp"')
    has_start = is_whole or (position >= 0 and (_get_timestamp(_parse_line(data, position)[0]) or since) < since)
    return has_start and data.count(_PATH_MARKER) <= MAX_RECORD_COUNT


def _has_succeeded(data: bytes, call: Any, start: int) -> bool:
    result = _find_block(data, "tool_use_id", call["id"], start, start + _PAIR_DISTANCE_BYTES)
    return result is not None and not result.get("is_error")


def _find_block(data: bytes, key: str, call_id: str, start: int, end: int) -> Any:
    """Return the content block whose `key` is `call_id`, among the lines from the offset `start` to `end`; or None."""
    while (position := data.find(call_id.encode(), start, end)) >= 0:
        record, _, start = _parse_line(data, position)
        with suppress(StopIteration, *MALFORMED_RECORD_ERRORS):
            return next(block for block in record["message"]["content"] if block.get(key) == call_id)
    return None


def _iterate_records(
    data: bytes, marker: bytes, since: float = 0, until: float = math.inf
) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Yield the records that contain `marker`, with their offsets, from the Unix time `until` back to `since`."""
    end = len(data)
    for _ in range(MAX_RECORD_COUNT):
        if (position := data.rfind(marker, 0, end)) < 0:
            return
        record, end, line_end = _parse_line(data, position)
        if (at := _get_timestamp(record) or since) < since:
            return
        if at <= until:
            yield record, end, line_end


def _parse_line(data: bytes, position: int) -> tuple[dict[str, Any], int, int]:
    """Return the record around the offset `position`, empty if it is malformed, and the offsets of its line."""
    start, end = data.rfind(b"\n", 0, position) + 1, data.find(b"\n", position) + 1 or len(data)
    with suppress(*MALFORMED_RECORD_ERRORS):
        return dict(json.loads(data[start:end])), start, end
    return {}, start, end


def _get_timestamp(record: dict[str, Any]) -> float | None:
    with suppress(*MALFORMED_RECORD_ERRORS):
        return datetime.fromisoformat(record["timestamp"]).timestamp()
    return None
