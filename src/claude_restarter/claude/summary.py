"""Summary of a whole transcript: the conversation's permissions, and the usage of one process."""

import json
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

from msgspec import Struct

from claude_restarter.claude.messages import (
    MALFORMED_RECORD_ERRORS,
    get_command_name,
    get_content_text,
    parse_command_record,
)
from claude_restarter.claude.runtime import MIN_DENIALS_VERSION, is_version_at_least

JsonObject = dict[str, Any]
_NON_PROMPT_PREFIXES = ("<local-command", "<bash-", "<task-notification>", "[Request interrupted")


class Response(Struct, frozen=True):
    """One model response, with its Unix time and token usage."""

    at: float
    usage: JsonObject
    is_main_thread: bool  # False for a subagent's response.


class TranscriptSummary(Struct):
    """A transcript's summary for the process that started at `since` (Unix time)."""

    since: float = 0
    # The state of the conversation.
    mode: str | None = None
    mode_at: float = 0  # An upper bound for the time when `mode` was recorded.
    worktree: str | None = None
    worktree_origin: str | None = None
    system_prompt: list[str] = []
    # The settings of slash commands and skills in the process's last turn.
    allowed_tools: list[str] = []
    denied_tools: list[str] = []
    model: str | None = None
    command_names: list[str] = []
    unrecorded_denials_cwd: str | None = None  # Where they ran, in a version that does not record `denied_tools`.
    # The activity of the process.
    prompt: str | None = None
    has_model_request: bool = False
    has_command_error: bool = False
    responses: dict[str, Response] = {}
    used_usd: float | None = None  # Recorded before each request, under `--max-budget-usd`.
    used_usd_at: float = 0
    # The conversation's cumulative cost before and after the process, in versions that carry it over on resume.
    initial_cost: JsonObject = {}
    final_cost: JsonObject = {}
    final_cost_at: float = 0
    inputs: JsonObject = {}  # The inputs of the requested tool calls, by id.

    @property
    def turns(self) -> int:
        """The number of responses on the main thread."""
        return sum(response.is_main_thread for response in self.responses.values())

    @property
    def recorded_mode(self) -> str | None:
        """The permission mode if this process recorded it, otherwise None."""
        return self.mode if self.mode_at >= self.since else None

    @property
    def failed_command(self) -> str | None:
        """The slash command that failed before any model request, leaving no turn to resume, or None."""
        is_command = (self.prompt or "").startswith("/")
        return self.prompt if is_command and self.has_command_error and not self.has_model_request else None


def summarize_transcript(
    lines: Iterable[bytes], since: float, tool_call_ids: Collection[str] = ()
) -> TranscriptSummary:
    """Summarize `lines`, the conversation's records followed by its subagents', skipping malformed ones.

    `since` is the Unix time when the process started. The inputs of the calls in `tool_call_ids` are collected.
    """
    builder = _SummaryBuilder(TranscriptSummary(since), tool_call_ids)
    for line in lines:
        with suppress(*MALFORMED_RECORD_ERRORS):
            builder.apply_record(json.loads(line))
    return builder.summary


class _SummaryBuilder:
    def __init__(self, summary: TranscriptSummary, tool_call_ids: Collection[str]) -> None:
        self.summary, self._tool_call_ids = summary, tool_call_ids
        self._timestamp = 0.0  # A record without a timestamp inherits that of the previous record.

    @property
    def _is_in_process(self) -> bool:
        return self._timestamp >= self.summary.since

    def apply_record(self, record: Any) -> None:
        if "timestamp" in record:
            self._timestamp = datetime.fromisoformat(record["timestamp"]).timestamp()
        content = record.get("attachment", record)
        if content["type"] == "assistant":
            self._apply_assistant(record)
        elif content["type"] == "budget_usd":
            self._apply_budget(content)
        elif not record.get("isSidechain") and content["type"] in _MAIN_THREAD_HANDLERS:
            _MAIN_THREAD_HANDLERS[content["type"]](self, content)
            is_command = content["type"] == "command_permissions" and self._is_in_process
            if is_command and not is_version_at_least(record["version"], MIN_DENIALS_VERSION):
                self.summary.unrecorded_denials_cwd = str(record["cwd"])

    def _apply_assistant(self, record: Any) -> None:
        summary, message, is_main_thread = self.summary, record["message"], not record.get("isSidechain")
        summary.inputs |= {
            block["id"]: block["input"] for block in message["content"] if block.get("id") in self._tool_call_ids
        }
        if not self._is_in_process:
            return
        if record.get("isApiErrorMessage"):
            summary.has_model_request |= is_main_thread
            summary.has_command_error |= not is_main_thread
        elif message["model"] != "<synthetic>":
            summary.has_model_request |= is_main_thread
            skill_calls = (block for block in message["content"] if block.get("name") == "Skill" and is_main_thread)
            summary.command_names += [str(call["input"].get("skill")).removeprefix("/") for call in skill_calls]
            summary.responses[message["id"]] = Response(self._timestamp, dict(message["usage"]), is_main_thread)
            # The cost is also recorded at startup, and after a crash that is the only cost record.
            if self._timestamp > summary.final_cost_at:
                summary.final_cost = {}

    def _apply_budget(self, attachment: Any) -> None:
        if self._is_in_process and attachment["used"] >= (self.summary.used_usd or 0):
            self.summary.used_usd, self.summary.used_usd_at = float(attachment["used"]), self._timestamp

    def _apply_user(self, record: Any) -> None:
        content = record["message"]["content"]
        if isinstance(record.get("permissionMode"), str):
            self._set_mode(record["permissionMode"])
        if "toolUseResult" in record:
            if record["toolUseResult"]["message"].startswith("Entered plan mode"):
                self._set_mode("plan")
        elif not (record.get("isMeta") or record.get("isCompactSummary")):
            self._apply_prompt(get_content_text(content))

    def _apply_prompt(self, text: str) -> None:
        summary = self.summary
        text = parse_command_record(text) or text
        if text == "/plan":
            self._set_mode("plan")
        if self._is_in_process and text and not text.startswith(_NON_PROMPT_PREFIXES):
            summary.prompt = summary.prompt or text
            summary.allowed_tools, summary.denied_tools, summary.model = [], [], None
            summary.command_names, summary.unrecorded_denials_cwd = [get_command_name(text) or ""], None

    def _apply_system(self, record: Any) -> None:
        if self._is_in_process and record["content"].startswith("<local-command-stderr>"):
            self.summary.has_command_error = True

    def _apply_permission_mode(self, record: Any) -> None:
        # This record is written periodically and at exit, so it can be much newer than the previous record.
        if record["permissionMode"] != self.summary.mode:
            self.summary.mode = str(record["permissionMode"])
            self.summary.mode_at = math.inf if self._is_in_process else self._timestamp

    def _apply_plan_mode_exit(self, _: Any) -> None:
        if self.summary.mode == "plan":  # The record does not name the new mode.
            self._set_mode("default")

    def _apply_command_permissions(self, attachment: Any) -> None:
        if self._is_in_process:
            self.summary.denied_tools += map(str, attachment.get("disallowedTools") or [])
            self.summary.allowed_tools += map(str, attachment.get("allowedTools") or [])
            self.summary.model = str(attachment["model"]) if attachment.get("model") else self.summary.model

    def _apply_worktree_state(self, record: Any) -> None:
        worktree = record["worktreeSession"]
        self.summary.worktree = worktree and str(worktree["worktreePath"])
        self.summary.worktree_origin = worktree and str(worktree["originalCwd"])

    def _apply_prompt_snapshot(self, attachment: Any) -> None:
        self.summary.system_prompt = list(map(str, attachment["systemPrompt"]))

    def _apply_cost_state(self, record: Any) -> None:
        cost = {
            "total_cost_usd": float(record["totalCostUSD"]),
            "duration_api_ms": int(record["totalAPIDuration"]),
            "modelUsage": dict(record["modelUsage"]),
        }
        if not self._is_in_process:
            self.summary.initial_cost = cost
        elif self.summary.initial_cost or record["startTime"] >= self.summary.since * 1000 - 1:
            # Without this condition, `cost` could include an unknown amount from the parent of a forked conversation.
            self.summary.final_cost = cost
            ended_at = (record["startTime"] + record.get("totalDuration", 0)) / 1000
            self.summary.final_cost_at = max(self._timestamp, ended_at)

    def _set_mode(self, mode: str) -> None:
        self.summary.mode, self.summary.mode_at = mode, self._timestamp


_MAIN_THREAD_HANDLERS: dict[str, Callable[[_SummaryBuilder, Any], None]] = {
    "user": _SummaryBuilder._apply_user,
    "system": _SummaryBuilder._apply_system,
    "permission-mode": _SummaryBuilder._apply_permission_mode,
    "plan_mode": lambda builder, _: builder._set_mode("plan"),
    "plan_mode_exit": _SummaryBuilder._apply_plan_mode_exit,
    "command_permissions": _SummaryBuilder._apply_command_permissions,
    "worktree-state": _SummaryBuilder._apply_worktree_state,
    "prompt_snapshot": _SummaryBuilder._apply_prompt_snapshot,
    "cost-state": _SummaryBuilder._apply_cost_state,
}


def read_denied_tools(lines: Iterable[bytes], since: float) -> list[str]:
    """Return the tool name of each call in `lines` that was denied at or after `since`. Other lines are not parsed."""
    tool_names, denied_tools = dict[str, str](), []
    for line in lines:
        with suppress(*MALFORMED_RECORD_ERRORS):
            if b'"tool_use"' in line:
                blocks = json.loads(line)["message"]["content"]
                tool_names |= {block["id"]: str(block["name"]) for block in blocks if block["type"] == "tool_use"}
            if b'"toolDenialKind"' in line and (record := json.loads(line))["toolDenialKind"]:
                is_in_range = datetime.fromisoformat(record["timestamp"]).timestamp() >= since
                denied_tools += [
                    str(tool_names[block["tool_use_id"]]) for block in record["message"]["content"] if is_in_range
                ]
    return denied_tools
