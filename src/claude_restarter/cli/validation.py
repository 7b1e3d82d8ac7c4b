"""Check what the user wants to queue: a message, a slash command, a check or a time."""

import os

from claude_restarter import paths
from claude_restarter.claude.arguments import is_inside_claude
from claude_restarter.claude.messages import (
    COMMON_BUILT_INS,
    MAX_MESSAGE_LENGTH,
    CommandSources,
    find_message_problem,
    find_refusal,
    get_command_name,
    sanitize_message,
)
from claude_restarter.cli.parsing import RESET, DueTime
from claude_restarter.errors import EXIT_USAGE, RestarterError
from claude_restarter.install import plugin
from claude_restarter.monitor import claude_processes, mod
from claude_restarter.monitor.quota import find_window_reset
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.records import SessionRecord
from claude_restarter.system import processes


class InvalidInputError(RestarterError):
    """Something cannot be queued, because of `problem`."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"nothing was queued: {problem}", EXIT_USAGE)
        self.problem = problem


def validate_message(text: str) -> str:
    """Return `text` as it will be sent."""
    if problem := find_message_problem(text) or find_message_problem(sanitize_message(text)):
        raise InvalidInputError(f"a message {problem}")
    return sanitize_message(text)


def validate_check(check: str) -> None:
    """Refuse a `check` that is no command, or that comes from Claude, whose permission rules it would escape."""
    if not check.strip() or "\0" in check or len(check) > MAX_MESSAGE_LENGTH:
        raise InvalidInputError(f"--if takes a shell command of 1 to {MAX_MESSAGE_LENGTH:,} characters")
    if is_inside_claude(dict(os.environ)) or _has_claude_ancestor():
        raise InvalidInputError(
            "a check runs outside Claude Code's permission rules, so --if works only from your own terminal"
        )


def validate_commands(texts: list[str], record: SessionRecord) -> None:
    """Refuse the slash commands among `texts` that the session `record` cannot run, as far as that is known now."""
    names = [name for text in texts if (name := get_command_name(text))]
    sources = _load_command_sources(record) if names else None
    for name in names:
        if problem := find_refusal(name, sources or {name: "user"} | COMMON_BUILT_INS):
            raise InvalidInputError(problem)


def resolve_due_time(due_time: DueTime | None, config_dir: str | None, conversation_id: str | None) -> float | None:
    """Return `due_time` as a Unix time. `RESET` is that of the conversation's account, plus `marginSeconds`."""
    if due_time != RESET:
        return due_time
    if (resets_at := find_window_reset(config_dir, conversation_id)) is None:
        raise InvalidInputError(
            "--at reset needs a reading of the current five-hour window, and there is none;"
            " `claude-restarter usage` says why"
        )
    return resets_at + ConfigFile().config.margin_seconds


def _has_claude_ancestor() -> bool:
    """Recognize a tool that has unset the variables that mark it."""
    pids = {process.pid for process in claude_processes.list_open_processes(paths.get_current_claude_directory())}
    return bool(pids) and not pids.isdisjoint(processes.list_ancestors(os.getpid()))


def _load_command_sources(record: SessionRecord) -> CommandSources | None:
    """Return the session's commands, or None if no Claude Code can list them yet."""
    is_interactive = not (record.headless or record.task) and record.claude_pid
    claude_directory = paths.get_claude_directory(record.config_dir)
    process = claude_processes.read_process(claude_directory, record.claude_pid or 0) if is_interactive else None
    if process and claude_processes.is_alive(process):
        if mod.is_loaded(process):
            return mod.request_commands(process)
        remedy = "it is not loaded in that session; see `claude-restarter doctor`"
    elif not plugin.has_mod(record.config_dir):
        remedy = "it is not installed; run `claude-restarter install`"
    elif record.restart.arguments.disables_mods():
        remedy = "that session's flags turn it off"
    else:
        return mod.read_commands(record.conversation_id or "") if record.headless else None
    raise InvalidInputError(f"a slash command needs the plugin, and {remedy}")
