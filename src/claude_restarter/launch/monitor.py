"""The entry points of a monitor: forked by the launcher, or run as a module for a session that has none."""

import os
import sys
import time
from copy import replace

from claude_restarter import paths
from claude_restarter.backends.plugin import BackgroundJobBackend, PluginBackend
from claude_restarter.claude import permissions
from claude_restarter.claude.arguments import Arguments
from claude_restarter.launch.task import wait_and_launch
from claude_restarter.monitor import claude_processes, discovery, peers, supervisor
from claude_restarter.monitor.control import START_TIMEOUT_SECONDS, allocate_session, start_monitor
from claude_restarter.monitor.loop import SHUTDOWN_GRACE_SECONDS, Monitor
from claude_restarter.monitor.mod import ModFooter
from claude_restarter.monitor.reporter import Reporter
from claude_restarter.monitor.texts import MONITOR_DEAD_TEXT, format_report
from claude_restarter.policy.reasons import Event, LogEvent, SessionState
from claude_restarter.policy.state import Report
from claude_restarter.store import logs, sessions
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.records import PluginTarget, RestartOptions, SessionRecord, Target
from claude_restarter.system import commands, processes
from claude_restarter.system.commands import Command, Environment
from claude_restarter.system.polling import Poller, PollSources, wait_until
from claude_restarter.tmux import PaneTarget

if sys.platform != "win32":
    from claude_restarter.tmux import server
    from claude_restarter.tmux.passthrough import PassthroughRelay, open_pane_pipe
    lazy from claude_restarter.backends.pane import (  # Only a pane's monitor loads libtmux, at its start.
        PaneBackend,
        PaneObserver,
    )


def load_pane_backend() -> None:
    """Resolve the lazy import of the pane backend: before forks share it, or long before a task's pane exists."""
    if sys.platform != "win32":
        _ = PaneBackend


def fork_monitor(session_id: str, environment: Environment) -> None:
    """Do what `control.start_monitor` does, for a command that starts many: a fork need not import the package again.

    The monitor keeps this process's command line, which must therefore hold no text of the user's.
    """

    def run_monitor() -> None:
        os.environ.clear()
        os.environ.update(environment)
        take_over_session(session_id)

    if sys.platform == "win32":
        start_monitor(session_id, environment)
    else:
        load_pane_backend()
        commands.fork_detached(run_monitor)


def replace_dead_monitor(session_id: str, crash_count: int) -> None:
    """Take over for the watchdog, after `crash_count` deaths in a row, unless Claude Code has gone too."""
    views = discovery.list_sessions(sessions.build_id_query(session_id)).sessions
    view = next((each for each in views if each.id == session_id), None)
    if view is None or view.record is None or paths.is_uninstalled():
        return
    is_idle_job = view.record.plugin and view.record.plugin.job_id and view.state is SessionState.INTERRUPTED
    if not (view.needs_monitor or is_idle_job or view.is_task):
        return
    if crash_count < supervisor.MAX_CRASH_COUNT:
        take_over_session(session_id, crash_count)
        return
    reporter, report = Reporter(session_id), Report(LogEvent.MONITOR_CRASHED, Event.NEEDS_USER)
    reporter.log_line(format_report(view, report))
    ModFooter().show_text(view.record.claude_pid, MONITOR_DEAD_TEXT)
    reporter.send_notifications(view, (report,), ConfigFile().config)
    reporter.notifier.flush()


def take_over_session(
    session_id: str, crash_count: int = 0, timeout_seconds: float = supervisor.ACQUIRE_TIMEOUT_SECONDS
) -> None:
    """Monitor a stored session that is a task, was adopted, or whose monitor was killed."""
    if (acquired := supervisor.acquire_session(session_id, timeout_seconds)) is None:
        return
    os.chdir("/")
    stored, channel = acquired
    record = replace(stored.record, host_id=processes.get_host_id())
    if record.pending_resume:
        logs.append_line(session_id, "a new monitor took over the wait")
    with supervisor.run_watchdog(session_id, crash_count):
        monitor = Monitor(record, channel, ConfigFile(), stored.updated_at)
        if record.task:
            load_pane_backend()
            if not wait_and_launch(monitor):
                return
        record = monitor.record
        if record.plugin:
            supervisor.prune_store()
            _monitor_plugin_session(monitor, record.plugin)
        elif sys.platform != "win32" and (pane := record.pane):
            output_descriptor = None
            if pane.is_private:
                server.restore_socket(pane.socket_path, pane.server_pid)
                tmux_path = server.find_client_program(pane.server_pid, pane.tmux_path)
                output_descriptor = open_pane_pipe(tmux_path, pane.socket_path, pane.pane_id)
            _monitor_pane(monitor, PaneObserver(record, pane), output_descriptor)


def monitor_new_task(session_id: str) -> None:
    """Monitor the task that `start` or `resume` is storing as `session_id`."""
    wait_until(lambda: sessions.has_record(session_id), START_TIMEOUT_SECONDS, 0.05)
    take_over_session(session_id, timeout_seconds=START_TIMEOUT_SECONDS)


def _monitor_plugin_session(monitor: Monitor, target: PluginTarget) -> None:
    if target.job_id:
        backend: PluginBackend = BackgroundJobBackend(monitor.record, target, target.job_id, monitor.reporter)
    else:
        backend = PluginBackend(monitor.record, target)
    is_uninstalled = monitor.run_loop_with_restarts(backend)
    backend.show_status_text([])
    if is_uninstalled or backend.is_plugin_removed():
        monitor.close_after_uninstall()
    elif target.job_id or not _follow_to_background(monitor):
        record = monitor.record
        # A reload ends a panel's process normally. The panel that reopens the conversation continues the record.
        may_be_reloading = target.is_panel and record.pending_resume is not None
        monitor.close_after_exit(
            lambda: backend.tracker.has_session_file() or (may_be_reloading and not peers.list_peer_records(record))
        )


def _follow_to_background(monitor: Monitor) -> bool:
    """Monitor the background job to which ← has moved the conversation, until it ends. Return False for no job."""
    record = monitor.record
    claude_directory = paths.get_claude_directory(record.config_dir)
    if job_id := claude_processes.find_job_id(claude_directory, record.conversation_id, record.started_at):
        monitor.switch_target(target := PluginTarget(job_id))
        _monitor_plugin_session(monitor, target)
    return job_id is not None


if sys.platform != "win32":

    def monitor_new_pane(
        command: Command, pid: int, target: PaneTarget, session_id: str | None, output_descriptor: int | None
    ) -> None:
        """Monitor `command`, which is starting as process `pid`. It reopens the interrupted `session_id`, if given."""
        if session_id is None:
            session_id, channel = allocate_session()
            arguments = Arguments(command.arguments)
            record = build_record(session_id, command, pid, target)
            is_reopened = arguments.has_option("--continue", "--resume") and not arguments.operands
            observer = PaneObserver(record, target, is_reopened=is_reopened)
        elif acquired := supervisor.acquire_session(session_id):
            record, channel = replace(acquired[0].record, pid=pid, target=target, started_at=time.time()), acquired[1]
            observer = PaneObserver(record, target, record.pending_resume.stop if record.pending_resume else None)
        else:
            return
        os.chdir("/")
        with supervisor.run_watchdog(session_id, crash_count=0):
            _monitor_pane(Monitor(record, channel, ConfigFile()), observer, output_descriptor)

    def _monitor_pane(monitor: Monitor, observer: PaneObserver, output_descriptor: int | None) -> None:
        monitor.store.save_record(monitor.record)
        supervisor.run_maintenance()
        relay = PassthroughRelay(output_descriptor, observer.pane.target.tty)
        backend = PaneBackend(monitor.record, observer, monitor.reporter, relay)
        is_uninstalled = monitor.run_loop_with_restarts(backend)
        backend.show_status_text([])
        if not is_uninstalled:
            record, is_pending = monitor.record, monitor.state.pending_resume or monitor.store.queue
            if is_pending and paths.has_plugin(record.config_dir) and _follow_to_background(monitor):
                supervisor.remove_server_directory(record)
            else:
                monitor.close_after_exit(backend.is_exit_abnormal)
            return
        monitor.close_after_uninstall()
        if observer.pane.target.is_private:  # The pane still needs its relay, and its directory removed at the end.
            watcher, poller = processes.ExitWatcher(monitor.record.pid), Poller()
            while not watcher.has_exited():
                poller.wait_for_change(PollSources((), watcher.descriptors, time.time() + 5, relay), 5)
                poller.take_clock_jump()
            time.sleep(2 * SHUTDOWN_GRACE_SECONDS)  # After a new `install`, another monitor reads that directory first.
            supervisor.remove_server_directory(monitor.record)


def build_record(session_id: str, command: Command, pid: int, target: Target) -> SessionRecord:
    """Return the first record of a session in which `command` is starting as process `pid`."""
    flags, dropped_flags = permissions.redact_arguments(Arguments(command.arguments), os.getcwd())
    variables = permissions.redact_environment(command.environment)
    return SessionRecord(
        id=session_id,
        cwd=os.getcwd(),
        pid=pid,
        started_at=time.time(),
        target=target,
        host_id=processes.get_host_id(),
        restart=RestartOptions(command.restartable_program, tuple(flags), tuple(dropped_flags), variables=variables),
        config_dir=paths.get_config_dir_variable(command.environment),
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case [session_id, previous_count, started_at]:
            replace_dead_monitor(session_id, supervisor.count_crashes(int(previous_count), float(started_at)))
        case [session_id, "task"]:
            monitor_new_task(session_id)
        case [session_id]:
            take_over_session(session_id)
