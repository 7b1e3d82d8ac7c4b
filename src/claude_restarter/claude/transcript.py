"""Reduction of transcript records to the conversation's state and its scheduled prompts, such as `/loop`."""

import json
import math
import re
from copy import replace
from datetime import datetime, tzinfo
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from claude_restarter.claude import api_errors, patterns
from claude_restarter.claude.banners import classify_banner, parse_banner, parse_notice
from claude_restarter.claude.messages import (
    COMPACTION_ERROR_PREFIX,
    MALFORMED_RECORD_ERRORS,
    CommandOutcome,
    CommandResult,
    get_command_name,
    get_content_text,
    hash_text,
    parse_command_record,
)
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.runtime import PLUGIN_NAME
from claude_restarter.claude.stops import Stop

_LOCAL_COMMAND_PREFIXES = ("<command-name>", "<local-command")  # With a turn, <command-message> is first.
_COMMAND_OUTPUT = re.compile(r"<local-command-std(?:out|(?P<error>err))>(?P<text>[^<]*)")
_NOTHING_TO_COMPACT = re.compile(r"(?:No|Not enough) messages to compact")

ScheduledTasks = dict[str, float]  # Maps a task id to the Unix time when the task expires.
_SCHEDULE_MARKERS = (b'"humanSchedule"', b'"scheduledFor"', b'"CronDelete"', b'"scheduled_task_fire"')
_DEFAULT_MAX_AGE_MS = 30 * 86_400_000
_NO_EXPIRY = math.inf  # Older versions record no due time, so a one-shot task stays until it fires.


class RecordKind(Enum):
    """The kind of the last significant record."""

    NONE = auto()
    PROMPT = auto()
    PROGRESS = auto()
    ANSWER = auto()
    INTERRUPT = auto()
    STOP = auto()


class TurnOrigin(Enum):
    """The trigger of a turn."""

    MESSAGE = auto()  # From the user or from claude-restarter.
    AUTO_CONTINUE = auto()
    SIDE_TURN = auto()  # A scheduled prompt, a task's report or a prompt queued before a stop. None resumes the work.


class Transcript(Struct, frozen=True):
    """The state of a conversation after the records read so far. Times are Unix times, or 0 for never."""

    last_record: RecordKind = RecordKind.NONE
    origin: TurnOrigin = TurnOrigin.MESSAGE
    stop: Stop | None = None
    implicit_stop: Stop | None = None  # A limit without a banner: a subagent's limit, or a wrap-up.
    unresolved_stop: Stop | None = None  # A stop that has been followed only by side turns.
    auto_continue: AutoContinueState | None = None
    auto_continue_at: float = 0
    queued_count: int = 0  # Prompts that run as soon as no dialog is open.
    prompted_at: float = 0
    answered_at: float = 0
    interrupted_at: float = 0  # Cleared by the next message, but not by a side turn.
    prompts: tuple[tuple[float, int], ...] = ()  # The time and `hash_text` value of each recent prompt.
    blocked_at: float = 0  # When a hook blocked a prompt, if no turn has begun since.
    previous_stop: Stop | None = None  # The stop that was in effect before the last prompt.
    command_name: str | None = None  # Of the last slash command that started no turn. Its output follows.
    command_result: CommandResult | None = None  # Of the last slash command, if no turn has begun since.

    @property
    def active_at(self) -> float:
        """The time of the latest prompt, response or stop."""
        return max(self.prompted_at, self.answered_at, self.stop.at if self.stop else 0)

    @property
    def unfinished_stop(self) -> Stop | None:
        """The stop whose work is unfinished although the last turn completed, or None."""
        return self.implicit_stop or self.unresolved_stop


def apply_record(transcript: Transcript, line: bytes, zone: tzinfo | None) -> Transcript:
    """Return `transcript` updated with the JSON record `line`. Malformed and unknown records are ignored."""
    try:
        record = json.loads(line)
        if record.get("isSidechain") or record["type"] not in _RECORD_HANDLERS:
            return transcript
        timestamp = datetime.fromisoformat(record["timestamp"]).timestamp()
        return _RECORD_HANDLERS[record["type"]](transcript, record, timestamp, zone)
    except MALFORMED_RECORD_ERRORS:
        return transcript


def _apply_assistant(transcript: Transcript, record: Any, timestamp: float, zone: tzinfo | None) -> Transcript:
    message = record["message"]
    text = get_content_text(message["content"])
    is_synthetic = message.get("model") == "<synthetic>"
    if record.get("isApiErrorMessage") or (is_synthetic and classify_banner(text)):
        stop = api_errors.parse_api_error(record, text, timestamp, zone)
        # The auto-continue notice can be written just before the error.
        notice = transcript.auto_continue if timestamp - transcript.auto_continue_at < 1 else None
        answered_at = min(transcript.answered_at, timestamp)  # The clock may have been set back.
        return replace(
            transcript, last_record=RecordKind.STOP, stop=stop, auto_continue=notice, answered_at=answered_at
        )
    if is_synthetic:
        return transcript
    if api_errors.is_restarting_agents(transcript.implicit_stop, message["content"], timestamp):
        transcript = replace(transcript, implicit_stop=None)
    kind = RecordKind.ANSWER if message.get("stop_reason") == "end_turn" else RecordKind.PROGRESS
    return replace(transcript, last_record=kind, stop=None, auto_continue=None, answered_at=timestamp, blocked_at=0)


def _apply_user(transcript: Transcript, record: Any, timestamp: float, zone: tzinfo | None) -> Transcript:
    content = record["message"]["content"]
    text = get_content_text(content)
    if "usageLimitNote" in record:
        stop = api_errors.parse_wrap_up_note(record["usageLimitNote"], text, timestamp)
        return replace(transcript, implicit_stop=stop)
    if text.startswith(_LOCAL_COMMAND_PREFIXES):
        return _apply_local_command(transcript, text, timestamp, zone)
    results = [] if isinstance(content, str) else [block for block in content if block["type"] == "tool_result"]
    failures = api_errors.extract_tool_failures(results) if results else api_errors.extract_report_failures(text)
    transcript = _apply_agent_errors(transcript, failures, timestamp, zone)
    origin = None if results else _classify_turn_origin(transcript, record, text)
    if origin is TurnOrigin.SIDE_TURN:
        return _begin_side_turn(transcript, timestamp)
    return _begin_turn(transcript, origin, text, timestamp) if origin else transcript


def _apply_local_command(transcript: Transcript, text: str, timestamp: float, zone: tzinfo | None) -> Transcript:
    """Apply the name or the output of a slash command that starts no turn."""
    if command := parse_command_record(text):
        return replace(transcript, command_name=get_command_name(command))
    result = _parse_command_output(transcript.command_name, text, timestamp, zone)
    return replace(transcript, command_result=result or transcript.command_result)


def _parse_command_output(name: str | None, text: str, timestamp: float, zone: tzinfo | None) -> CommandResult | None:
    """Return the result of the command `name` for the text of a record; None if that is no command's output."""
    # A skill that runs as an agent prints a line too, but its turn continues.
    if (match := _COMMAND_OUTPUT.match(text)) is None or "<forked-skill-launch>" in text:
        return None
    if not match["error"] or _NOTHING_TO_COMPACT.search(match["text"]):
        return CommandResult(name, CommandOutcome.SUCCEEDED, timestamp)
    banner = match["text"].removeprefix(COMPACTION_ERROR_PREFIX)
    stop = parse_banner(banner, timestamp, zone, is_recorded=True) if banner != match["text"] else None
    return CommandResult(name, CommandOutcome.FAILED, timestamp, stop)


def _apply_agent_errors(transcript: Transcript, errors: list[str], timestamp: float, zone: tzinfo | None) -> Transcript:
    stop = api_errors.select_latest_limit(transcript.implicit_stop, errors, timestamp, zone)
    return replace(transcript, implicit_stop=stop)


def _begin_turn(transcript: Transcript, origin: TurnOrigin, text: str, timestamp: float) -> Transcript:
    prompts = (*transcript.prompts[-9:], (timestamp, hash_text(parse_command_record(text) or text)))
    # Claude Code 2.1.233 can write the first prompt after its response.
    if not transcript.prompted_at and 0 < transcript.active_at - timestamp < 5:
        return replace(transcript, prompted_at=timestamp, prompts=prompts)
    is_interrupt = text.startswith("[Request interrupted")
    return Transcript(
        RecordKind.INTERRUPT if is_interrupt else RecordKind.PROMPT,
        origin,
        queued_count=transcript.queued_count,
        prompted_at=timestamp,
        answered_at=transcript.answered_at,
        interrupted_at=timestamp if is_interrupt else 0,
        prompts=prompts,
        previous_stop=transcript.stop or transcript.unfinished_stop,
    )


def _classify_turn_origin(transcript: Transcript, record: Any, text: str) -> TurnOrigin | None:
    """Return the origin of the turn that `record` starts, or None if it starts no turn."""
    stop = transcript.stop or transcript.unfinished_stop
    origin = record.get("origin") or {}
    if origin.get("kind") == "auto-continuation":
        return TurnOrigin.AUTO_CONTINUE
    if patterns.HOOK_WAKE.match(text):
        return TurnOrigin.MESSAGE
    is_own = (origin.get("kind"), origin.get("name")) == ("plugin", PLUGIN_NAME)
    if not is_own and (record.get("promptSource") == "system" or api_errors.is_agent_report(text)):
        return TurnOrigin.SIDE_TURN
    if record.get("isMeta") or record.get("isCompactSummary") or text.startswith("<bash-"):
        return None
    predates_stop = stop and record.get("promptSource") == "queued" and record.get("sentAtMs", 0) / 1000 < stop.at
    return TurnOrigin.SIDE_TURN if predates_stop else TurnOrigin.MESSAGE


def _begin_side_turn(transcript: Transcript, timestamp: float) -> Transcript:
    # If the stopped turn was itself a side turn, as in a loop, the next side turn resumes its work.
    has_unfinished_work = transcript.origin is not TurnOrigin.SIDE_TURN or transcript.unresolved_stop
    unresolved_stop = (transcript.stop or transcript.unresolved_stop) if has_unfinished_work else None
    return replace(
        transcript,
        last_record=RecordKind.PROMPT,
        origin=TurnOrigin.SIDE_TURN,
        stop=None,
        unresolved_stop=unresolved_stop,
        prompted_at=timestamp,
    )


def _apply_attachment(transcript: Transcript, record: Any, timestamp: float, zone: tzinfo | None) -> Transcript:
    """Apply a message or a report that arrived during a turn and became part of it."""
    attachment = record["attachment"]
    if attachment["type"] != "queued_command":
        return transcript
    text = get_content_text(attachment["prompt"])
    is_wake_up = patterns.HOOK_WAKE.match(text)
    if api_errors.is_agent_report(text) and not is_wake_up:
        return _apply_agent_errors(transcript, api_errors.extract_report_failures(text), timestamp, zone)
    is_message = is_wake_up or (attachment.get("commandMode") == "prompt" and not attachment.get("isMeta"))
    return replace(transcript, origin=TurnOrigin.MESSAGE, unresolved_stop=None) if is_message else transcript


def _apply_queue_operation(transcript: Transcript, record: Any, timestamp: float, zone: tzinfo | None) -> Transcript:
    delta = {"enqueue": 1, "dequeue": -1, "remove": -1}.get(record["operation"], -transcript.queued_count)
    return replace(transcript, queued_count=max(0, transcript.queued_count + delta))


def _apply_system(transcript: Transcript, record: Any, timestamp: float, zone: tzinfo | None) -> Transcript:
    if record.get("preventContinuation") is True and transcript.last_record is not RecordKind.PROGRESS:
        return _block_prompt(transcript, bool(patterns.PROMPT_STOPPED.match(record["content"])), timestamp)
    if record["content"].startswith(_LOCAL_COMMAND_PREFIXES):
        return _apply_local_command(transcript, record["content"], timestamp, zone)
    notice = parse_notice(record["content"])
    return replace(transcript, auto_continue=notice, auto_continue_at=timestamp) if notice else transcript


def _block_prompt(transcript: Transcript, is_prompt_kept: bool, timestamp: float) -> Transcript:
    """Apply a hook's rejection of a prompt. `is_prompt_kept` means that it was recorded although it started no turn."""
    if transcript.last_record is RecordKind.PROMPT and transcript.origin is not TurnOrigin.SIDE_TURN and is_prompt_kept:
        transcript = replace(transcript, unresolved_stop=transcript.previous_stop, prompts=transcript.prompts[:-1])
    return replace(transcript, blocked_at=timestamp)


_RECORD_HANDLERS = {
    "assistant": _apply_assistant,
    "user": _apply_user,
    "attachment": _apply_attachment,
    "queue-operation": _apply_queue_operation,
    "system": _apply_system,
}


def apply_schedule_record(tasks: ScheduledTasks, line: bytes) -> ScheduledTasks:
    """Return `tasks` updated with the JSON record `line`. Malformed and unrelated records are ignored."""
    if not any(marker in line for marker in _SCHEDULE_MARKERS):
        return tasks
    try:
        record = json.loads(line)
        return _SCHEDULE_HANDLERS[record["type"]](tasks, record)
    except MALFORMED_RECORD_ERRORS:
        return tasks


def _remove_fired_task(tasks: ScheduledTasks, record: Any) -> ScheduledTasks:
    return {task_id: expiry for task_id, expiry in tasks.items() if task_id != record["taskId"] or expiry != _NO_EXPIRY}


def _remove_deleted_tasks(tasks: ScheduledTasks, record: Any) -> ScheduledTasks:
    task_ids = [block["input"]["id"] for block in record["message"]["content"] if block.get("name") == "CronDelete"]
    return {task_id: expiry for task_id, expiry in tasks.items() if task_id not in task_ids}


def _add_task(tasks: ScheduledTasks, record: Any) -> ScheduledTasks:
    result = record["toolUseResult"]
    if "scheduledFor" in result:
        return tasks | {"wake-up": result["scheduledFor"] / 1000}
    created_at = datetime.fromisoformat(record["timestamp"]).timestamp()
    expiry = created_at + result.get("maxAgeMs", _DEFAULT_MAX_AGE_MS) / 1000 if result["recurring"] else _NO_EXPIRY
    return tasks | {result["id"]: expiry}


_SCHEDULE_HANDLERS = {"system": _remove_fired_task, "assistant": _remove_deleted_tasks, "user": _add_task}
