"""Run the check of a queued message. Its output is discarded, and it does not outlive its monitor."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from subprocess import DEVNULL

from claude_restarter.monitor.transcripts import load_summary
from claude_restarter.policy.state import Checking, FollowUp
from claude_restarter.store.records import SessionRecord
from claude_restarter.system import processes
from claude_restarter.system.commands import Environment

EXIT_CANNOT_EXECUTE = 126  # As a shell reports it.


class CheckRunner:
    """Keeps a check running for exactly as long as the follow-up is in its `Checking` stage."""

    def __init__(self) -> None:
        self._key: tuple[str, float] | None = None  # Identifies one run: the message's ID, and its turn.
        self._process: subprocess.Popen[bytes] | None = None
        self._guard: processes.ParentDeathPipe | None = None

    @property
    def is_active(self) -> bool:
        """Whether a check has been started, and the policy has not used its result yet."""
        return self._key is not None

    def get_exit_code(self) -> int | None:
        """Return the exit code of the check, as a shell would report it; None while it runs, or if there is none."""
        if self._key is None:
            return None
        exit_code = self._process.poll() if self._process else EXIT_CANNOT_EXECUTE
        return 128 - exit_code if exit_code and exit_code < 0 else exit_code

    def apply_follow_up(self, follow_up: FollowUp | None, record: SessionRecord) -> None:
        """End a check that `follow_up` no longer needs, and start the one that it needs."""
        key, check = None, None
        if follow_up and isinstance(follow_up.stage, Checking):
            key, check = (follow_up.message.id, follow_up.prompted_at), follow_up.message.check
        if key != self._key:
            self._end_check()
            self._key = key
            if check:
                self._start_check(check, record)

    def _start_check(self, check: str, record: SessionRecord) -> None:
        environment, directory = _get_environment(record), _get_directory(record)
        with suppress(OSError, ValueError):
            self._process = subprocess.Popen(
                _build_shell_argv(check, environment),
                cwd=directory,
                env=environment | {"PWD": directory},
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=DEVNULL,
                **processes.NEW_SESSION,
            )
            self._guard = processes.ParentDeathPipe(processes.build_group_kill_argv(self._process.pid))

    def _end_check(self) -> None:
        """What a finished check has left running, such as a server, stays."""
        if self._process and self._process.poll() is None:
            processes.kill_process_tree(self._process.pid)
            self._process.wait()
        if self._guard:
            self._guard.close_pipe()
        self._process = self._guard = None


def _get_environment(record: SessionRecord) -> Environment:
    """A monitor that replaced another may not have the session's environment, but its Claude Code does."""
    pid = None if record.headless else record.claude_pid
    return (pid and processes.get_environment(pid)) or dict(os.environ)


def _get_directory(record: SessionRecord) -> str:
    """The record of a run has the directory in which each attempt starts, and from which it enters its worktree."""
    summary = load_summary(record.config_dir, [record.conversation_id], 0) if record.headless else None
    return (summary and summary.worktree) or record.cwd


def _build_shell_argv(check: str, environment: Environment) -> list[str]:
    if sys.platform == "win32":
        # Without the last statement, PowerShell would reduce every failure to exit code 1.
        script = f"{check}\nif (-not $?) {{ exit $(if ($LASTEXITCODE) {{ $LASTEXITCODE }} else {{ 1 }}) }}"
        return [shutil.which("pwsh") or "powershell", "-NoProfile", "-NonInteractive", "-Command", script]
    return [environment.get("SHELL") or "/bin/sh", "-c", check]
