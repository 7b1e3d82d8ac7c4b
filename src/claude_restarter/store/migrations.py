"""Import the JSON files of releases before the database: session records of formats 1 to 4, and queues of format 1.

A file is imported only while no monitor of those releases can use it, and is deleted after the commit. Until then it
is read in place. A file that cannot be decoded is reported and left alone.
"""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from claude_restarter import paths
from claude_restarter.claude.stops import CAUSES_BY_LABEL, StopCause
from claude_restarter.errors import RestarterError
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import QueuedMessage
from claude_restarter.store import messages, sessions
from claude_restarter.store.database import StoreError, open_transaction
from claude_restarter.store.records import SessionRecord
from claude_restarter.store.sessions import Lifecycle, StoredSession
from claude_restarter.system import files
from claude_restarter.system.files import Lock, try_lock

type JsonObject = dict[str, Any]

LAST_RECORD_FORMAT, LAST_QUEUE_FORMAT = 4, 1
_STAGE_TAGS = {"aside": "standby", "declined": "cancelled"}
# Format 1 stored its reasons as sentences. The first of these phrases that occurs in one decides.
_REASONS_BY_PHRASE = {
    "own wait goes on": Reason.CANCELLED_WITH_COUNTDOWN,
    "cancelled by you": Reason.CANCELLED,
    "cancelled Claude Code's own wait": Reason.AUTO_CONTINUE_CANCELLED,
    "before this session was opened": Reason.INHERITED_STOP,
    "you interrupted": Reason.RESUME_INTERRUPTED,
    "only you can": Reason.NOT_RETRYABLE,
    "(maxRetries)": Reason.MAX_RETRIES,
    "hours of tries": Reason.RETRY_TIMEOUT,
    "is a guess": Reason.ESTIMATED_TIME,
    "continues first": Reason.AUTO_CONTINUE_FIRST,
    "still in force": Reason.STILL_ACTIVE,
    "no answer yet": Reason.AWAITING_ANSWER,
    "turns it back on": Reason.DISABLED,
    "is in front": Reason.NOT_FOREGROUND,
    "tmux": Reason.NO_TMUX,
    "another session": Reason.CONVERSATION_LOCKED,
    "another Claude Code": Reason.OPEN_ELSEWHERE,
    "shell mode": Reason.SHELL_MODE,
    "a box or list": Reason.OTHER_INPUT,
    "permission prompt": Reason.PERMISSION,
    "not recognised": Reason.UNKNOWN_SCREEN,
    "being written": Reason.DRAFT_IN_USE,
    "another is stashed": Reason.STASH_IN_USE,
    "did not send it": Reason.NOT_SENT,
    "as it was entered": Reason.INPUT_MISMATCH,
    **dict.fromkeys(["did not close", "did not work", "scrolled up"], Reason.KEY_UNCONFIRMED),
}
_CAUSES_BY_KIND = {
    "limit": StopCause.USAGE_LIMIT,
    "error": StopCause.SERVER_ERROR,
    "needs-user": StopCause.REQUEST_REFUSED,
    "interrupted": StopCause.INTERRUPTED,
}


class LegacyFiles(Struct):
    """The content of the files that are not in the database, and an error message for each that is unreadable."""

    sessions: dict[Path, StoredSession] = {}
    queues: dict[Path, tuple[QueuedMessage, ...]] = {}
    problems: dict[Path, str] = {}


def import_legacy_files() -> LegacyFiles:
    """Import the files that can be imported now, and return the rest. This is safe to repeat after an interruption."""
    if not (_list_files("sessions") or _list_files("queues")):
        return LegacyFiles()
    with ExitStack() as locks, suppress(OSError, RestarterError):  # The disk is full, or another process imports.
        directory = paths.make_private_directory(paths.get_state_directory())
        locks.enter_context(Lock(directory / "import.lock", timeout_seconds=0))
        _import_unused_files(_read_legacy_files(locks))
    with ExitStack() as locks:
        return _read_legacy_files(locks)


def has_legacy_record(session_id: str) -> bool:
    """Return whether a file that has not been imported holds the ID `session_id`."""
    return (paths.get_sessions_directory() / f"{session_id}.json").exists()


def remove_legacy_queue(conversation_id: str) -> None:
    """Delete the queue file of `conversation_id`, if there is one."""
    for path in _list_files("queues"):
        if path.stem == conversation_id:
            files.edit_file(path, lambda _: None)


def convert_record(content: JsonObject) -> SessionRecord:
    """Return the record for the `content` of a file of format 1 to 4. Only format 1's banner text is dropped."""
    old = _upgrade_format_1(content) if content["format"] == 1 else content
    restart_keys = "flags", "dropped_flags", "turn_flags", "variables", "mode"
    restart = _select_keys(old, *restart_keys) | {"program": old["program"] or None}
    if budget := old.get("spent"):
        restart["budget"] = _rename_keys(budget, counted="is_counted", since="started_at", report="totals")
    new = _select_keys(old, "id", "cwd", "started_at", "config_dir", "name", "denied_tools", "history")
    new |= {"pid": old["pid"] or None, "conversation_id": old["conversation"], "limit_count": old["limits"]}
    new |= {"target": _convert_target(old), "restart": restart}
    new["status"] = {"state": old["phase"], "reason": old["why"], "due_at": old["due"]}
    if instance := old.get("presence"):
        new["instance"] = _rename_keys(instance, visible="is_visible", takes_text="accepts_messages")
        new["instance"]["pid"] = instance["pid"] or None
    if resume := old["wait"]:
        stage = {"type": _STAGE_TAGS.get(resume["stage"], resume["stage"]), "at": resume.get("at")}
        new["pending_resume"] = _rename_keys(
            resume, seen_at="observed_at", tries="attempt_count", heeds_cancel="honors_cancel_notice"
        ) | {
            "stop": _rename_keys(resume["stop"], recorded="is_recorded"),
            "stage": stage | {"reason": resume.get("why")},
        }
    return msgspec.convert(new, SessionRecord)


def convert_queue(content: JsonObject) -> tuple[QueuedMessage, ...]:
    """Return the messages for the `content` of a queue file of format 1."""
    queue = [each | {"due_at": each["due"] or None, "claimed_at": each.get("sent_at")} for each in content["messages"]]
    return msgspec.convert(queue, tuple[QueuedMessage, ...])


def _list_files(directory_name: str) -> list[Path]:
    """Return the JSON files in `directory_name` of the state directory, and of the one that 1.0 used on macOS."""
    roots = {os.path.realpath(paths.get_state_directory())}
    if sys.platform == "darwin":
        roots.add(os.path.realpath(paths.XDG_DIRECTORIES.user_state_path))
    directories = [Path(root, directory_name) for root in roots]
    return [each / name for each in directories for name in files.list_names(each) if name.endswith(".json")]


def _list_pending_files() -> tuple[list[Path], list[Path]]:
    """Return the queue files and the record files, after deleting those that an interrupted import has committed."""
    imported = set[str]()
    with suppress(StoreError), open_transaction() as connection:
        imported = {identity for (identity,) in connection.execute("SELECT identity FROM imported_files")}
    queue_paths, record_paths = set(_list_files("queues")), set(_list_files("sessions"))
    committed = {path for path in queue_paths | record_paths if imported and _get_identity(path) in imported}
    for path in committed:
        with suppress(OSError):
            files.remove_file(path)
    return list(queue_paths - committed), list(record_paths - committed)


def _read_legacy_files(locks: ExitStack) -> LegacyFiles:
    """Decode all files. Add the lock of each session that a dead monitor has left behind to `locks`."""
    legacy = LegacyFiles()
    queue_paths, record_paths = _list_pending_files()
    for path in queue_paths:
        if (queue := _decode_file(path, LAST_QUEUE_FORMAT, convert_queue, legacy.problems)) is not None:
            legacy.queues[path] = queue
    queued_counts = {path.stem: len(queue) for path, queue in legacy.queues.items()}
    for path in record_paths:
        # If the session has a row, the holder is a monitor of this release that started before the import.
        is_locked = _is_locked(path.with_suffix(".lock"), locks) and not sessions.has_record(path.stem)
        if record := _decode_file(path, LAST_RECORD_FORMAT, convert_record, legacy.problems):
            record = replace(record, id=path.stem)
            if (resume := record.pending_resume) and path.with_suffix(f".{int(resume.stop.at)}.cancel").exists():
                record = sessions.apply_cancel_requests(record, [(record.id, int(resume.stop.at))])
            lifecycle = Lifecycle.ENDED if record.status.state is SessionState.ENDED else Lifecycle.INTERRUPTED
            lifecycle = Lifecycle.OPEN if path.with_suffix(".pipe").exists() else lifecycle
            updated_at, queued_count = (
                files.get_modification_time(path),
                queued_counts.get(record.conversation_id or ""),
            )
            legacy.sessions[path] = StoredSession(record, lifecycle, updated_at or 0, queued_count or 0, is_locked)
    return legacy


def _is_locked(path: Path, locks: ExitStack) -> bool:
    with suppress(OSError):
        if not path.exists():
            return False
        if lock := try_lock(path):
            locks.enter_context(lock)
            return False
    return True


def _decode_file[Result](
    path: Path, last_format: int, convert: Callable[[JsonObject], Result], problems: dict[Path, str]
) -> Result | None:
    try:
        content = files.read_json_object(path)
        if content["format"] <= last_format:
            return convert(content)
        problems[path] = f"could not read {path}: a newer claude-restarter wrote it"
    except RestarterError as error:
        problems[path] = str(error)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        if path.exists():  # Or its monitor has just removed it.
            detail = f"{error} is missing" if isinstance(error, KeyError) else error
            problems[path] = f"could not read {path}: it is damaged ({detail})"
    return None


def _import_unused_files(legacy: LegacyFiles) -> None:
    busy_conversations = {each.record.conversation_id for each in legacy.sessions.values() if each.has_outdated_monitor}
    record_paths = [path for path, session in legacy.sessions.items() if not session.has_outdated_monitor]
    queue_paths = [path for path in legacy.queues if path.stem not in busy_conversations]
    if not (record_paths or queue_paths):
        return
    identities = [[_get_identity(path)] for path in (*queue_paths, *record_paths)]
    with open_transaction(write=True) as connection:
        # A file that cannot be deleted must never be imported again: its messages may have been sent by then.
        connection.executemany("INSERT INTO imported_files (identity) VALUES (?)", identities)
        existing_ids = {session_id for (session_id,) in connection.execute("SELECT id FROM sessions")}
        for path in record_paths:
            if path.stem not in existing_ids:
                sessions.write_session(connection, legacy.sessions[path])
        for path in queue_paths:
            messages.insert_messages(connection, path.stem, legacy.queues[path])
    for path in (*queue_paths, *record_paths):
        files.remove_file(path)
    for directory in {path.parent for path in record_paths}:
        _remove_side_files(directory, {path.stem for path in record_paths})
    with open_transaction(write=True) as connection:
        connection.executemany("DELETE FROM imported_files WHERE identity = ?", identities)


def _get_identity(path: Path) -> str:
    return ascii((str(path), files.get_modification_time(path)))


def _remove_side_files(directory: Path, session_ids: set[str]) -> None:
    """Delete the markers of `session_ids`. On macOS, also move the logs that 1.0 kept beside `directory`."""
    for name in files.list_names(directory):
        if name.partition(".")[0] in session_ids and name.endswith((".left", ".cancel")):
            files.remove_file(directory / name)
    for name in files.list_names(directory.parent / "log") if sys.platform == "darwin" else []:
        shutil.move(directory.parent / "log" / name, paths.make_private_directory(paths.get_log_directory()) / name)


def _convert_target(old: JsonObject) -> JsonObject | None:
    if (run := old.get("run")) is not None:
        renamed = _rename_keys(run, config="config_path", overrides="config_overrides", progress_file="progress_path")
        return renamed | {"type": "headless", "progress_modified_ns": run["progress_written"] or None}
    if hook := old.get("hook"):
        return {"type": "plugin", "job_id": hook["job"], "escape_pid": hook["escape_pid"] or None}
    if pane := old["pane"]:
        new_keys = {"tmux": "tmux_path", "socket": "socket_path", "server": "server_pid", "id": "pane_id"}
        return _rename_keys(pane, **new_keys, private="is_private") | {"type": "pane"}
    return None


def _upgrade_format_1(old: JsonObject) -> JsonObject:
    """Return `old` in format 2."""
    new = old | {"why": _parse_reason(old["reason"]), "limits": old["resumes"]}
    if not (resume := old["wait"]):
        return new
    stage: JsonObject = {"stage": "scheduled"}
    if resume["sent_at"] is not None:
        stage = {"stage": "sent", "at": resume["sent_at"]}
    elif resume["cancelled"] is not None:
        stage = {"stage": "declined", "why": _parse_reason(resume["cancelled"]) or Reason.CANCELLED}
    elif resume["forced"] or resume["slot"] is not None:
        stage = {"stage": "ready", "at": resume["slot"] or resume["seen_at"]}
    cause = CAUSES_BY_LABEL.get(resume["stop"]["label"]) or _CAUSES_BY_KIND[resume["stop"]["kind"]]
    stop = resume["stop"] | {"cause": cause, "banner": ""}
    return new | {"wait": resume | stage | {"stop": stop, "heeds_cancel": not resume["forced"]}}


def _parse_reason(sentence: str) -> Reason | None:
    return next((reason for phrase, reason in _REASONS_BY_PHRASE.items() if phrase in sentence), None)


def _select_keys(content: JsonObject, *keys: str) -> JsonObject:
    return {key: content[key] for key in keys if content.get(key) is not None}


def _rename_keys(content: JsonObject, **new_keys: str) -> JsonObject:
    return content | {new_key: content[old_key] for old_key, new_key in new_keys.items()}
