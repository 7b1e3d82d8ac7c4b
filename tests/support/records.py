"""Builders for transcript lines in the format of Claude Code 2.1.358."""

import json
import uuid
from datetime import UTC, datetime

BANNER = "You've hit your 5-hour limit · resets 3pm (UTC)"


def build_record(kind, content, timestamp, message=None, **fields):
    record = {"type": kind, "timestamp": datetime.fromtimestamp(timestamp, UTC).isoformat(), "isSidechain": False}
    return json.dumps(record | {"message": {"content": content} | (message or {})} | fields).encode() + b"\n"


def build_prompt(timestamp, text="go", **fields):
    return build_record("user", text, timestamp, **fields)


def build_answer(timestamp, text="All done."):
    return build_record("assistant", [{"type": "text", "text": text}], timestamp, {"stop_reason": "end_turn"})


def build_limit(timestamp, resets_at=54_030, text=BANNER, **fields):
    defaults = {"isApiErrorMessage": True, "error": "rate_limit", "quotaLimits": {"resetsAt": resets_at}}
    return build_record("assistant", [{"type": "text", "text": text}], timestamp, **defaults | fields)


def build_system_record(timestamp, **fields):
    record = {"type": "system", "timestamp": datetime.fromtimestamp(timestamp, UTC).isoformat()}
    return json.dumps(record | fields).encode() + b"\n"


def build_metadata_record(kind, **fields):
    return json.dumps({"type": kind} | fields, separators=(",", ":")).encode() + b"\n"


def build_tool_records(timestamp, name, tool_input, is_error=False, **result_fields):
    """Return the lines of a tool call and its result."""
    call_id = f"toolu_{uuid.uuid4().hex}"
    call = build_record(
        "assistant", [{"type": "tool_use", "id": call_id, "name": name, "input": tool_input}], timestamp
    )
    result = {"type": "tool_result", "tool_use_id": call_id, "content": "", "is_error": is_error}
    return call + build_record("user", [result], timestamp, **result_fields)
