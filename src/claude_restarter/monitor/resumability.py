"""What keeps a task from starting unattended, or `resume` from reopening a session.

`start` and `resume` refuse with these messages, and `status` shows them in place of a command that would fail.
"""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from claude_restarter import paths
from claude_restarter.claude import permissions
from claude_restarter.claude.arguments import Option
from claude_restarter.claude.budget import BudgetLimits, ConsumedBudget
from claude_restarter.errors import RestarterError
from claude_restarter.monitor import claude_processes
from claude_restarter.store.records import RestartOptions, SessionRecord
from claude_restarter.system import commands, files
from claude_restarter.system.commands import get_caller_environment
from claude_restarter.system.git import find_checkout, find_main_root

_FLAGS_RESTORED_FROM_TRANSCRIPT = ("--system-prompt", "--append-system-prompt")


class ResumeChecker:
    """Checks any number of records against one reading of the environment and of Claude Code's files."""

    def __init__(self) -> None:
        self._is_disabled, self._environment = paths.is_disabled(), get_caller_environment()
        self._list_open_conversations = cache(_list_open_conversations)
        self._list_transcript_ids = cache(_list_transcript_ids)
        self._is_directory = cache(os.path.isdir)

    def find_problem(self, record: SessionRecord) -> str | None:
        """Return why no flag lets `resume` reopen `record`, with what to do instead; or None."""
        if record.conversation_id is None and not record.task:
            if "--no-session-persistence" in record.restart.flags:
                return "--no-session-persistence stored no conversation; start it again"
            return "Claude Code did not report its conversation ID; choose it with `claude --resume`"
        if not record.restart.program:
            remedy = f"start it with the same launcher, with --resume {record.conversation_id}"
            return f"what launched it may have restricted Claude; {remedy}, in {paths.abbreviate_path(record.cwd)}"
        if self._is_disabled:
            return "claude-restarter is disabled; run `claude-restarter enable` first"
        if not record.task and record.conversation_id in self._list_open_conversations(record.config_dir):
            return "its conversation is open in another Claude Code"
        if not self._is_directory(record.cwd):
            return f"its directory {record.cwd} no longer exists"
        if record.pending_resume and not self._has_transcript(record):
            return "Claude Code no longer has its transcript; start it again"
        if missing_names := permissions.find_missing_variables(self._environment, record.restart.variables):
            return f"{missing_names[0]} restricted Claude; set it as it was, and try again"
        return None

    def format_hint(self, record: SessionRecord) -> str:
        """Return the command that reopens the interrupted session `record`, or what to do if none does."""
        if record.plugin and record.plugin.job_id:
            return format_resume_command(record.id, [])
        if problem := self.find_problem(record):
            return problem
        if record.headless and not (record.task or record.pending_resume or self._has_transcript(record)):
            return "its task was not saved; start it again"
        return format_resume_command(
            record.id, _list_required_flags(record.restart, bool(record.headless and not record.task))
        )

    def _has_transcript(self, record: SessionRecord) -> bool:
        return record.conversation_id in self._list_transcript_ids(record.config_dir)


def format_resume_command(session_id: str, required_flags: list[str]) -> str:
    """Return the `resume` command for `session_id`, with a placeholder for the value of each of `required_flags`."""
    flags = "".join(f" {name} VALUE" for name in required_flags)
    return f"claude-restarter resume {session_id}{f' --{flags}' if flags else ''}"


def list_missing_files(option: Option) -> list[str]:
    """Return the files and directories that `option` requires, and that do not exist."""
    return [path for path in permissions.list_option_files(option) if not os.path.exists(path)]


def _list_required_flags(restart: RestartOptions, has_used_budget: bool) -> list[str]:
    options = restart.arguments.options
    restricting_flags = permissions.select_restricting_flags(list(restart.dropped_flags))
    names = [name for name in restricting_flags if name not in _FLAGS_RESTORED_FROM_TRANSCRIPT]
    names += [option.name for option in options if list_missing_files(option)]
    if has_used_budget:
        names += BudgetLimits(options, {}).list_unknown_limits(
            restart.budget or ConsumedBudget(0, turns=None, usd=None)
        )
    return list(dict.fromkeys(names))


def _list_open_conversations(config_dir: str | None) -> set[str]:
    return {
        each.conversation_id for each in claude_processes.list_open_processes(paths.get_claude_directory(config_dir))
    }


def _list_transcript_ids(config_dir: str | None) -> set[str]:
    return {path.stem for path in paths.find_transcripts(paths.get_claude_directory(config_dir), "*")}


def find_tmux() -> str | None:
    """Return the tmux for a detached session, or None if there is none."""
    return commands.find_executable("tmux", dict(os.environ)) if sys.platform != "win32" else None


def find_launch_problem(record: SessionRecord) -> str | None:
    """Return why the task `record` cannot start now, with what to do about it; or None."""
    directory = paths.abbreviate_path(record.cwd)
    if not os.path.isdir(record.cwd):
        return f"its directory {directory} no longer exists"
    if not _is_trusted(Path(os.path.realpath(record.cwd)), record.config_dir):
        return f"Claude Code does not trust {directory} yet; run claude there once, and answer its question"
    for option in record.restart.arguments.options:
        if missing_paths := list_missing_files(option):
            return f"{option.name} names {missing_paths[0]}, which does not exist"
    if not (find_tmux() or paths.has_plugin(record.config_dir)):
        return "without tmux it needs the plugin; run claude-restarter install"
    if not find_tmux() and record.restart.arguments.disables_mods():
        return "without tmux it needs the plugin, which its flags turn off"
    return None


def _is_trusted(directory: Path, config_dir: str | None) -> bool:
    """A directory inherits trust from those above it within its repository, and a worktree from its repository."""
    candidates = [directory, *directory.parents]
    if checkout := find_checkout(directory):
        candidates = [*candidates[: candidates.index(checkout.root) + 1], find_main_root(checkout)]
    with suppress(RestarterError, AttributeError):
        projects = files.read_json_object(paths.get_claude_state_file(config_dir)).get("projects", {})
        return any(projects.get(each.as_posix(), {}).get("hasTrustDialogAccepted") for each in candidates)
    return False
