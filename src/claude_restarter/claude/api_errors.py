"""Parsing of API errors that end a turn, and of limits that leave the turn looking complete.

Claude Code's structured fields take precedence over the error text. A limit leaves no banner if it stops an agent, a
workflow or a teammate, or if Claude Code tells the model to wrap up.
"""

import json
import re
from datetime import tzinfo
from typing import Any

from claude_restarter.claude import patterns
from claude_restarter.claude.banners import (
    classify_banner,
    classify_limit,
    classify_provider_error,
    extract_agent_banner,
    parse_banner,
)
from claude_restarter.claude.messages import MALFORMED_RECORD_ERRORS, get_content_text
from claude_restarter.claude.stops import MODEL_LIMITS, Stop, StopCause, StopKind
from claude_restarter.formatting import HOUR_SECONDS

# Keyed by the `limit_kind` field. Any other value is a limit that is classified by its text.
_CAUSES_BY_LIMIT_KIND = {
    "seat_tier": StopCause.BLOCKED,
    "member_disabled": StopCause.BLOCKED,
    "group_zero": StopCause.BLOCKED,
    "credits_only_model": StopCause.NO_CREDIT,
    "daily_cap": StopCause.DAILY_LIMIT,
}
# Keyed by the `apiError` field, which is more specific than `error`.
_TRANSIENT_CAUSES = {
    "connection_failed": StopCause.NO_CONNECTION,
    "request_timeout": StopCause.NO_CONNECTION,
    "no_response": StopCause.NO_CONNECTION,
    "computer_slept": StopCause.CONNECTION_LOST,
    "stream_idle_timeout": StopCause.BROKEN_STREAM,
    "unexpected_response": StopCause.BROKEN_STREAM,
    "empty_completion": StopCause.BROKEN_STREAM,
}
_ALL_KINDS = tuple(StopKind)
# Keyed by the `error` field: the default cause, and the kinds of cause with which the text may override it.
_CAUSES_BY_ERROR = {
    "rate_limit": (StopCause.USAGE_LIMIT, _ALL_KINDS),
    "server_error": (StopCause.SERVER_ERROR, (StopKind.ERROR,)),
    "overloaded": (StopCause.OVERLOADED, ()),
    "billing_error": (StopCause.NO_CREDIT, (StopKind.LIMIT, StopKind.NEEDS_USER)),
    "authentication_failed": (StopCause.LOGGED_OUT, (StopKind.ERROR, StopKind.NEEDS_USER)),
    "cloud_credential_error": (StopCause.LOGGED_OUT, ()),
    "oauth_org_not_allowed": (StopCause.BLOCKED, (StopKind.NEEDS_USER,)),
    "account_on_hold": (StopCause.BLOCKED, ()),
    "verification_required": (StopCause.VERIFICATION_REQUIRED, ()),
    "max_output_tokens": (StopCause.OUTPUT_TOO_LONG, (StopKind.NEEDS_USER,)),
    "invalid_request": (StopCause.REQUEST_REFUSED, _ALL_KINDS),
    "model_not_found": (StopCause.REQUEST_REFUSED, ()),
}
_GENERIC_CAUSES = (StopCause.UNKNOWN_ERROR, StopCause.REQUEST_REFUSED)

_TASK_PREFIX = "<task-notification>"
_TEAMMATE_PREFIXES = ("Another Claude session sent a message", "<teammate-message")
_FAILED_TASK = re.compile(r"<status>failed</status>\s*<summary>(.*?)</summary>", re.DOTALL)
# The lookahead excludes a match inside an agent's own result.
_FAILURE_LIST = re.compile(r"<failures>((?:(?!<failures>).)*)</failures>(?!.*</result>)", re.DOTALL)
_FAILURE = re.compile(r"(?m)\bfailed: (.+)$")
_IDLE_TEAMMATE = re.compile(r'(?m)^\{"type": ?"idle_notification".*\}$')
_AGENT_TOOLS = ("Agent", "Task", "SendMessage", "Workflow")


def parse_api_error(record: Any, text: str, timestamp: float, zone: tzinfo | None) -> Stop | None:
    """Return the stop for `record`: a transcript record, or a `stream-json` event with the fields in snake case."""
    try:
        params = record.get("apiErrorParams") or record.get("api_error_params") or {}
        cause = classify_api_error(text, record.get("error"), record.get("apiError") or record.get("api_error"), params)
        resets_at = (record.get("quotaLimits") or params.get("rate_limit_info") or {}).get("resetsAt")
    except MALFORMED_RECORD_ERRORS:  # The fields have an unknown schema, but the turn has still ended.
        cause, resets_at = classify_api_error(text, None), None
    return parse_banner(text, timestamp, zone, cause=cause, resets_at=resets_at, is_recorded=True)


def classify_api_error(text: str, error: str | None, api_error: str | None = None, params: Any = None) -> StopCause:
    """Return the cause for the error `text` and its `error`, `apiError` and `apiErrorParams` fields."""
    params = params or {}
    if compaction_error := params.get("compaction_error"):
        return classify_banner(compaction_error) or StopCause.CONTEXT_FULL
    if kind := params.get("limit_kind"):
        cause = _CAUSES_BY_LIMIT_KIND.get(kind) or classify_limit(text)
        return StopCause.MODEL_LIMIT if kind == "model" and cause not in MODEL_LIMITS else cause
    if api_error == "usage_limit_reached":
        return classify_limit(text)
    # Claude Code derives `error` from the HTTP status, and providers report a quota under any status.
    if api_error not in _TRANSIENT_CAUSES and (provider_cause := classify_provider_error(text)):
        return provider_cause
    field_cause, allowed_kinds = _CAUSES_BY_ERROR.get(error or "", (StopCause.UNKNOWN_ERROR, _ALL_KINDS))
    if api_error in _TRANSIENT_CAUSES:
        field_cause, allowed_kinds = _TRANSIENT_CAUSES[api_error], (StopKind.ERROR,)
    elif api_error and field_cause.kind is StopKind.NEEDS_USER:
        allowed_kinds = (StopKind.NEEDS_USER,)  # Claude Code identified the error, and it is not transient.
    text_cause = classify_banner(text)
    if text_cause is None or text_cause.kind not in allowed_kinds:
        return field_cause
    return field_cause if text_cause in _GENERIC_CAUSES and field_cause is not StopCause.UNKNOWN_ERROR else text_cause


def is_agent_report(text: str) -> bool:
    """Return whether the user message `text` was sent by a task or a teammate."""
    return text.startswith((_TASK_PREFIX, *_TEAMMATE_PREFIXES))


def extract_report_failures(text: str) -> list[str]:
    """Return the error text of each failed agent in the report `text`."""
    if text.startswith(_TEAMMATE_PREFIXES):
        return [json.loads(notice).get("failureReason") or "" for notice in _IDLE_TEAMMATE.findall(text)]
    if not text.startswith(_TASK_PREFIX):
        return []
    summaries = _FAILED_TASK.findall(text.partition("<result>")[0])
    return [*summaries, *(_FAILURE.findall("\n".join([*summaries, *_FAILURE_LIST.findall(text)])))]


def extract_tool_failures(results: list[Any]) -> list[str]:
    """Return the limit banners of foreground agents in the tool `results`, ignoring the errors of other tools."""
    errors = [get_content_text(block["content"]) for block in results if block.get("is_error")]
    return [extract_agent_banner(error) or "" for error in errors]


def select_latest_limit(earlier: Stop | None, errors: list[str], timestamp: float, zone: tzinfo | None) -> Stop | None:
    """Return the limit that resets last, among `earlier` and the agents' `errors`."""
    stops = [parse_banner(extract_agent_banner(text) or text, timestamp, zone, is_recorded=True) for text in errors]
    limits = [stop for stop in (*stops, earlier) if stop and stop.kind is StopKind.LIMIT]
    return max(limits, key=lambda stop: stop.resets_at or 0, default=None)


def is_restarting_agents(stop: Stop | None, content: Any, timestamp: float) -> bool:
    """Return whether the assistant message `content` starts agents after the limit `stop` has reset."""
    if stop is None or stop.resets_at is None or timestamp < stop.resets_at or isinstance(content, str):
        return False
    return any(block.get("name") in _AGENT_TOOLS for block in content)


def parse_wrap_up_note(note: object, text: str, timestamp: float) -> Stop | None:
    """Return the stop for a wrap-up `note`, which has no reset time. A user-set budget needs a full 5-hour window."""
    if note not in ("wrap_up", "near_limit"):
        return None
    resets_at = timestamp + 5 * HOUR_SECONDS if patterns.USER_BUDGET_NOTE.search(text) else None
    return Stop(StopCause.USAGE_LIMIT, timestamp, resets_at, is_recorded=True)
