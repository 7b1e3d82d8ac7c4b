"""Wait until the task of `start` is due, and start its Claude Code, which then gets the task like a queued message."""

import os
import re
import subprocess
import sys
import time
from contextlib import chdir
from copy import replace

from claude_restarter import paths
from claude_restarter.backends.task import TaskBackend
from claude_restarter.claude import permissions
from claude_restarter.claude.arguments import Arguments
from claude_restarter.errors import RestarterError
from claude_restarter.install import programs
from claude_restarter.monitor import resumability
from claude_restarter.monitor.loop import Monitor
from claude_restarter.policy.observation import ServiceState
from claude_restarter.store import messages
from claude_restarter.store.records import PluginTarget, SessionRecord
from claude_restarter.store.sessions import Lifecycle
from claude_restarter.system import files, processes
from claude_restarter.system.commands import Command
from claude_restarter.tmux import PaneTarget

if sys.platform != "win32":
    from claude_restarter.launch import private_server

BACKGROUND_TIMEOUT_SECONDS = 60
_JOB_ID = re.compile(rb"claude attach ([\w-]+)")


def wait_and_launch(monitor: Monitor) -> bool:
    """Return True once `monitor.record` has a Claude Code, and False if the task has ended without one."""
    monitor.record = replace(monitor.record, pid=os.getpid())
    while not monitor.run_loop_with_restarts(TaskBackend(monitor.record)) and monitor.store.queue:
        try:
            monitor.complete_launch(_launch_claude(monitor.record))
            return True
        except OSError as error:
            monitor.fail_launch(error.strerror or type(error).__name__)
        except RestarterError as error:
            monitor.fail_launch(str(error))
    is_uninstalled = monitor.control.service_state is ServiceState.UNINSTALLED
    monitor.reporter.log_line(f"the task was not started, as it was {'uninstalled' if is_uninstalled else 'removed'}")
    monitor.close(Lifecycle.INTERRUPTED if is_uninstalled else None)
    return False


def _launch_claude(record: SessionRecord) -> SessionRecord:
    """Start Claude Code with no prompt, and return the record for it."""
    assert record.conversation_id and record.restart.program
    if problem := resumability.find_launch_problem(record):
        raise RestarterError(problem)
    program = programs.resolve_claude(record.restart.program)
    command = Command(program, list(record.restart.flags), programs.build_claude_environment(program))
    flags, _ = permissions.redact_arguments(Arguments(command.arguments))  # A `resume` must not repeat `--worktree`.
    record = replace(record, started_at=time.time(), restart=replace(record.restart, flags=tuple(flags)), instance=None)
    if sys.platform != "win32" and (tmux_path := resumability.find_tmux()):
        command = command.with_arguments(["--session-id", record.conversation_id or "", *command.arguments])
        with chdir(record.cwd):
            process = private_server.start_detached_server(tmux_path, command)
        pid, tty, environment = process
        return replace(record, pid=pid, target=PaneTarget.from_environment(tmux_path, tty, environment, True))
    return _start_background_job(record, command)


def _start_background_job(record: SessionRecord, command: Command) -> SessionRecord:
    """Claude Code chooses the ID of a job's conversation, so the queue moves to that."""
    argv = [command.path, "--bg", *command.arguments]
    try:
        output = processes.run_command(
            argv, BACKGROUND_TIMEOUT_SECONDS, check=False, cwd=record.cwd, env=command.environment
        )
    except subprocess.TimeoutExpired as error:
        raise RestarterError(f"claude --bg did not return within {BACKGROUND_TIMEOUT_SECONDS} s") from error
    if (match := _JOB_ID.search(output)) is None:
        raise RestarterError("claude --bg failed; run it with the same flags to see why")
    job_id = match[1].decode()
    job = files.read_json_object(paths.get_job_file(paths.get_claude_directory(record.config_dir), job_id))
    if not isinstance(conversation_id := job.get("sessionId"), str):
        raise RestarterError(f"background job {job_id} names no conversation")
    messages.move_queue(record.conversation_id or "", conversation_id)
    return replace(record, pid=None, target=PluginTarget(job_id), conversation_id=conversation_id)
