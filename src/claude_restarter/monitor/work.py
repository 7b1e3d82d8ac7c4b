"""Read what a session did from its transcripts and from git. None of it is ever stored."""

import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from claude_restarter.claude import work
from claude_restarter.monitor import transcripts
from claude_restarter.policy.timeline import WORK_ACTIVITIES, Period
from claude_restarter.store.records import SessionRecord
from claude_restarter.system import git
from claude_restarter.system.git import Commit, GitError

MAX_SESSION_BYTES = 32 << 20
MAX_TOTAL_BYTES = 160 << 20  # For all sessions of a report, so that its time does not grow with their transcripts.
ANSWER_BYTES = 2 << 20
_WORKTREE = re.compile(r".*[/\\]\.claude[/\\]worktrees[/\\][^/\\]+")


class Work(Struct):
    """What a session did. Each of `notes` says why a part is missing."""

    last_answer: str | None = None
    changed_files: list[str] = []
    denied_tools: list[str] = []
    commits: list[Commit] = []
    notes: list[str] = []


def load_work(record: SessionRecord, periods: list[Period], time_range: tuple[float, float], max_bytes: int) -> Work:
    """Return the work of `record` in `periods`, and between the Unix times of `time_range`, from `max_bytes`."""
    result, directory = Work(), record.cwd
    work_periods = [period for period in periods if period.activity in WORK_ACTIVITIES]
    since, until = time_range
    main_paths = list_transcripts(record)
    all_paths = [*main_paths, *transcripts.list_agent_transcripts(main_paths, since)]
    is_complete, remaining_bytes = True, max_bytes
    for path in all_paths:
        # Each transcript but the last leaves at least half for the others.
        data, is_whole = _read_tail(path, remaining_bytes if path == all_paths[-1] else remaining_bytes // 2)
        remaining_bytes -= len(data)
        is_complete &= work.is_covered(data, is_whole, since)
        result.changed_files += work.list_changed_files(data, since, until)
        result.denied_tools += work.list_denied_tools(data, since, until)
        if path in main_paths[:1] and (worktree := _WORKTREE.match(work.find_working_directory(data) or "")):
            directory = worktree[0]
        if path in main_paths:
            result.last_answer = result.last_answer or work.find_last_answer(data, until)
    result.changed_files = sorted(set(result.changed_files))
    if not main_paths and work_periods:
        result.notes.append("Its transcript is missing, so its answer, files and denied calls are left out.")
    if not is_complete:
        result.notes.append("Only the end of its transcript was read, so earlier files and denied calls are left out.")
    if work_periods:
        _add_commits(result, directory, work_periods)
    return result


def load_last_answer(record: SessionRecord) -> str | None:
    """Return the end of the last answer in the session's transcripts."""
    answers = (work.find_last_answer(_read_tail(path, ANSWER_BYTES)[0]) for path in list_transcripts(record))
    return next(filter(None, answers), None)


def list_transcripts(record: SessionRecord) -> list[Path]:
    """Return the transcripts of the session's conversations, the latest first."""
    return transcripts.list_transcripts(record.config_dir, reversed(record.conversation_ids))


def _add_commits(result: Work, directory: str, periods: list[Period]) -> None:
    if not os.path.isdir(directory):
        result.notes.append("Its directory no longer exists, so its commits are left out.")
        return
    try:
        result.commits = git.list_commits(directory, [(int(each.start), each.end) for each in periods])
    except GitError as error:
        result.notes.append(f"Its commits are left out: {error}.")


def _read_tail(path: Path, max_bytes: int) -> tuple[bytes, bool]:
    """Return the last `max_bytes` of `path`, and whether that is all of it."""
    with suppress(OSError), path.open("rb") as file:
        offset = file.seek(max(0, os.fstat(file.fileno()).st_size - max_bytes))
        return file.read(max_bytes), offset == 0
    return b"", False
