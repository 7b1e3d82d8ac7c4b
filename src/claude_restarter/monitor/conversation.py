"""Read a conversation from Claude Code's files: its end incrementally, or the whole of it once."""

import time
from collections.abc import Callable
from contextlib import suppress
from copy import replace
from datetime import tzinfo
from pathlib import Path

from claude_restarter import paths
from claude_restarter.claude.keyboard import Key, parse_key_bindings
from claude_restarter.claude.messages import CommandOutcome, CommandResult
from claude_restarter.claude.stops import Stop
from claude_restarter.claude.tracking import Conversation
from claude_restarter.claude.transcript import RecordKind, Transcript, apply_record, apply_schedule_record
from claude_restarter.errors import RestarterError
from claude_restarter.monitor import claude_processes, mod
from claude_restarter.monitor.claude_processes import CONVERSATION_ID, ClaudeProcess
from claude_restarter.monitor.transcripts import find_transcript, get_write_time
from claude_restarter.store.records import SessionRecord
from claude_restarter.system import files, processes
from claude_restarter.system.files import IncrementalReader
from claude_restarter.system.polling import FileSignature, get_signature

MAX_BACKLOG_BYTES = 4 << 20  # Only the end of a transcript determines the state of the last turn.
REBINDING_SECONDS = 3  # For this long after a change, Claude Code may still use the old key bindings.


class ConversationTracker:
    """Tracks the conversation of the Claude Code `pid`, also when /clear replaces it or ← moves it."""

    def __init__(
        self, config_dir: str | None, pid: int | None, opened_at: float, conversation_id: str | None = None
    ) -> None:
        self._claude_directory = paths.get_claude_directory(config_dir)
        self._refreshed_at = opened_at
        self._transcript_reader: IncrementalReader[Transcript] | None = None
        self._schedule_reader: IncrementalReader[dict[str, float]] | None = None
        self._transcript_signature: FileSignature = None
        self.conversation = Conversation(conversation_id, opened_at=opened_at)
        self.process: ClaudeProcess | None = None  # The one that ran the conversation at the last refresh.
        self.mod_report = mod.ModReport()
        self.track_process(pid)

    @property
    def has_transcript(self) -> bool:
        """Whether the conversation's transcript has been found."""
        return self._transcript_reader is not None

    @property
    def sessions_directory(self) -> Path:
        """The directory of session files, which changes when any Claude Code starts or exits."""
        return self._claude_directory / "sessions"

    def track_process(self, pid: int | None) -> None:
        """Read the session file of process `pid` from now on, or none."""
        self._pid = self._launched_pid = pid
        self._session_file = pid and claude_processes.get_session_file(self._claude_directory, pid)
        self._has_read_session_file = False
        self._unrelated_pids: set[int] = set()

    def switch_conversation(self, conversation_id: str) -> None:
        """Track `conversation_id` from now on."""
        if conversation_id != self.conversation.id:
            self.conversation = Conversation(conversation_id, opened_at=self._refreshed_at)
            self._transcript_reader = None

    def record_refusal(self, name: str) -> None:
        """Have `conversation` show that the slash command `name` was not run, which leaves no trace in any file."""
        self.conversation = replace(self.conversation, refusal=CommandResult(name, CommandOutcome.REFUSED, time.time()))

    def has_session_file(self) -> bool:
        """Return whether the session file exists. After Claude Code's exit, that means a crash."""
        return isinstance(self._session_file, Path) and self._session_file.exists()

    def list_files(self, include_transcript: bool = True) -> list[Path]:
        """Return the files whose change requires a refresh."""
        result = [self._session_file] if isinstance(self._session_file, Path) else []
        if self.conversation.pid and self.conversation.pid != self._pid:
            result.append(claude_processes.get_session_file(self._claude_directory, self.conversation.pid))
        if self.process:
            result.append(mod.get_report_path(self.process.conversation_id))
        if self._pid != self._launched_pid:  # A wrapper can start another Claude Code.
            result.append(self.sessions_directory)
        return [*result, self._transcript_reader.path] if self._transcript_reader and include_transcript else result

    def refresh_conversation(self, zone: tzinfo | None) -> Conversation:
        """Read the session file and the new end of the transcript, and return the result."""
        process = claude_processes.read_process(self._claude_directory, self._pid) if self._pid else None
        process = process or self._find_wrapped_process()
        self._has_read_session_file |= process is not None
        if parked_job_id := process and process.parked_job_id:
            listed = claude_processes.list_processes(self._claude_directory)
            process = next((each for each in listed if each.job_id == parked_job_id), None)
        if process and self._has_own_transcript(process):
            self.switch_conversation(process.conversation_id)
        self._refreshed_at, self.process = time.time(), process
        if report_id := process.conversation_id if process else self.conversation.id:
            self.mod_report = mod.read_report(report_id)
        # After ←, the transcript and what was reported about it are still those of the previous ID.
        previous = (
            mod.read_report(self.conversation.id)
            if self.conversation.id and self.conversation.id != report_id
            else self.mod_report
        )
        self.conversation = replace(
            _apply_process(self.conversation, process),
            is_in_background=bool(parked_job_id),
            is_detached=process.is_detached if process else bool(parked_job_id),
            paused_at=max(self.mod_report.paused_at, previous.paused_at),
            rewound_at=max(self.mod_report.rewound_at, previous.rewound_at),
            dropped_at=self.mod_report.dropped_at,
            menu_opened_at=self.mod_report.menu_opened_at,
            transcript=self._read_transcript(zone),
        )
        return self.conversation

    def may_have_stopped(self, zone: tzinfo | None) -> bool:
        """Return whether the running turn seems to have ended. A transcript that is still growing is not read."""
        previous_signature = self._transcript_signature
        self._transcript_signature = self._transcript_reader and get_signature(self._transcript_reader.path)
        if self._transcript_signature != previous_signature:
            return False
        transcript = self._read_transcript(zone)
        is_running = transcript.last_record in (RecordKind.PROMPT, RecordKind.PROGRESS)
        return transcript != self.conversation.transcript and not is_running

    def get_schedule_end(self) -> float:
        """Return until when a scheduled prompt may start a turn, or 0. The first call reads the whole transcript."""
        if self._transcript_reader is None:
            return 0
        if self._schedule_reader is None or self._schedule_reader.path != self._transcript_reader.path:
            self._schedule_reader = IncrementalReader(self._transcript_reader.path, {})
        with suppress(OSError):
            return max(self._schedule_reader.read_summary(apply_schedule_record).values(), default=0)
        return 0

    def search_conversation(self, since: float, is_match: Callable[[str], bool]) -> None:
        """Switch to the conversation that was written after `since` and satisfies `is_match`, if exactly one does."""
        candidates = self._claude_directory.glob("projects/*/*-*-*.jsonl")
        recent_ids = [path.stem for path in candidates if get_write_time(path) > since]
        if len(matches := [each for each in recent_ids if CONVERSATION_ID.fullmatch(each) and is_match(each)]) == 1:
            self.switch_conversation(matches[0])

    def read_stop(self, conversation_id: str, zone: tzinfo | None) -> Stop | None:
        """Return the stop at the end of the transcript of another conversation."""
        tracker = ConversationTracker(str(self._claude_directory), None, 0, conversation_id)
        return tracker.refresh_conversation(zone).transcript.stop

    def _has_own_transcript(self, process: ClaudeProcess) -> bool:
        """A conversation that ← moved gets a new ID at once, but its own transcript only with the next message."""
        conversation_id = process.conversation_id
        if process.job_id and conversation_id.startswith(process.job_id) and self.conversation.id:
            is_current = conversation_id == self.conversation.id
            return is_current or find_transcript(self._claude_directory, conversation_id) is not None
        return True

    def _find_wrapped_process(self) -> ClaudeProcess | None:
        """If `claude` is a script that starts the real one, the session file has the pid of a descendant."""
        if not self._launched_pid or (self._has_read_session_file and self._pid == self._launched_pid):
            return None
        new_pids = {each.pid for each in claude_processes.list_processes(self._claude_directory)} - self._unrelated_pids
        own_pids = (
            [pid for pid in processes.list_descendants(self._launched_pid) if pid in new_pids] if new_pids else []
        )
        self._unrelated_pids |= new_pids - set(own_pids)
        if process := claude_processes.read_process(self._claude_directory, own_pids[0]) if own_pids else None:
            self._pid = process.pid
            self._session_file = claude_processes.get_session_file(self._claude_directory, process.pid)
        return process

    def _read_transcript(self, zone: tzinfo | None) -> Transcript:
        if self._transcript_reader is None and (path := find_transcript(self._claude_directory, self.conversation.id)):
            self._transcript_reader = IncrementalReader(path, Transcript(), MAX_BACKLOG_BYTES)
        try:
            if self._transcript_reader:
                return self._transcript_reader.read_summary(lambda summary, line: apply_record(summary, line, zone))
        except OSError:
            self._transcript_reader = None
        return Transcript()


def get_key_bindings_file(record: SessionRecord) -> Path:
    """Return the `keybindings.json` that applies to the session."""
    return paths.get_claude_directory(record.config_dir) / "keybindings.json"


def load_key_bindings(record: SessionRecord) -> dict[Key, str]:
    """Return the keys that work in the session now: none just after a change, and the defaults without a valid file."""
    if "--safe-mode" not in record.restart.flags:
        with suppress(OSError, RestarterError):
            path = get_key_bindings_file(record)
            is_settled = abs(time.time() - path.stat().st_mtime) >= REBINDING_SECONDS
            return parse_key_bindings(files.read_json_object(path)) if is_settled else {}
    return parse_key_bindings({})


def _apply_process(conversation: Conversation, process: ClaudeProcess | None) -> Conversation:
    if process is None:
        return replace(conversation, pid=None, status=None, status_at=0, has_permission_prompt=False)
    return replace(
        conversation,
        cwd=process.cwd or conversation.cwd,
        name=process.name or (conversation.name if process.job_id else None),
        pid=process.pid,
        process_identity=process.identity,
        job_id=process.job_id,
        status=process.status,
        status_at=process.status_at,
        has_permission_prompt=process.has_permission_prompt,
        # A background job can start long before we see it take the conversation over.
        opened_at=min(conversation.opened_at, process.started_at) if process.job_id else conversation.opened_at,
    )
