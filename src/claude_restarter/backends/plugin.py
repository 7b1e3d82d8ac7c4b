"""A conversation that has no pane: Claude Code's files are observed, and the mod submits each message."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from copy import replace
from pathlib import Path

from claude_restarter import paths
from claude_restarter.backends.mod_sender import ModSender
from claude_restarter.claude.keyboard import ESCAPE, Key
from claude_restarter.claude.runtime import MIN_MOD_VERSION, is_version_at_least
from claude_restarter.claude.tracking import TranscriptTurnTracker
from claude_restarter.config import Config
from claude_restarter.errors import RestarterError
from claude_restarter.install import plugin, programs
from claude_restarter.monitor import claude_processes, mod
from claude_restarter.monitor.backend import ActionResult, MonitorContext, ObservationResult, get_process_details
from claude_restarter.monitor.conversation import ConversationTracker, load_key_bindings
from claude_restarter.monitor.reporter import Reporter
from claude_restarter.monitor.texts import get_redraw_time, list_status_line_variants
from claude_restarter.policy.observation import BackendKind, ModState, Observation, TerminalState
from claude_restarter.policy.reasons import PENDING_STATES, Reason
from claude_restarter.policy.state import Action, PolicyState, PressKey, RespawnJob, SendMessage
from claude_restarter.store.records import PluginTarget, SessionRecord
from claude_restarter.system import files, processes
from claude_restarter.system.console import get_local_zone
from claude_restarter.system.polling import PollSources, WatchedPath

PROCESS_CHECK_SECONDS = 5
COMMAND_TIMEOUT_SECONDS = 25


class PluginBackend:
    """The `Backend` for an editor's panel, or a terminal without tmux."""

    def __init__(self, record: SessionRecord, target: PluginTarget) -> None:
        self.process_details = get_process_details(record)
        self.tracker = ConversationTracker(record.config_dir, record.pid, record.started_at, record.conversation_id)
        self._record, self._target = record, target
        self._exit_watcher, self._turn_tracker = processes.ExitWatcher(record.pid), TranscriptTurnTracker()
        self._had_plugin, self._was_suspended = paths.has_plugin(record.config_dir), False
        self._footer, self._mod_state = mod.ModFooter(), ModState.NOT_LOADED
        self._sender = ModSender(self.tracker)

    def is_plugin_removed(self) -> bool:
        """Return whether the user has removed the plugin since this monitor started."""
        return self._had_plugin and not paths.has_plugin(self._record.config_dir)

    def is_finished(self, state: PolicyState) -> bool:
        """Return whether the conversation has left this process, or the plugin was removed."""
        return self._has_session_ended(state) or self.is_plugin_removed()

    def show_status(self, context: MonitorContext) -> float:
        """Update the line in Claude Code's footer, and return when its rounded countdown changes."""
        self.show_status_text(list_status_line_variants(context.view, time.time(), get_local_zone()))
        return get_redraw_time(context.view, time.time())

    def show_status_text(self, variants: list[str]) -> None:
        """Show the first of `variants` in Claude Code's footer, or remove our line if there is none."""
        self._footer.show_text(self.process_details.pid, "".join(variants[:1]))

    def get_poll_sources(self, context: MonitorContext) -> PollSources:
        """Watch Claude Code's files. The mod's pipe and a suspension have to be polled."""
        check_at = time.time() + min(PROCESS_CHECK_SECONDS, context.config.poll_interval_seconds)
        descriptors = [] if self._exit_watcher.has_exited() else self._exit_watcher.descriptors
        paths = [WatchedPath(path) for path in self._list_files(context.state)]
        return PollSources(paths, descriptors, min(check_at, context.state.next_decision_at or math.inf))

    def handle_poll(self, context: MonitorContext, changed_paths: set[WatchedPath], has_control_event: bool) -> bool:
        """Return whether a file, the mod or a suspension has changed, or a decision is due."""
        was_continued = self._was_suspended and not processes.is_suspended(self.process_details.pid)
        is_due = time.time() >= (context.state.next_decision_at or math.inf)
        return bool(changed_paths) or was_continued or is_due or self._get_mod_state() is not self._mod_state

    def observe_session(self, context: MonitorContext) -> ObservationResult:
        """Observe Claude Code's files, and the mod's report."""
        conversation = self.tracker.refresh_conversation(get_local_zone())
        key_bindings = load_key_bindings(self._record) if self._target.escape_pid else {}
        self._was_suspended = bool(context.state.stage) and processes.is_suspended(self.process_details.pid)
        self._mod_state = self._get_mod_state()
        if self.tracker.process and context.state.stage and self._mod_state is ModState.NOT_LOADED:
            mod.set_pending_marker(self.tracker.process.conversation_id, True)  # On Windows, the mod then listens.
        is_declined = self._sender.check_submission(context.state)
        is_declined |= self._sender.is_inherited_resume_undelivered(context.state)
        observation = Observation(
            snapshot=self._turn_tracker.take_snapshot(conversation, time.time(), get_local_zone()),
            backend_kind=BackendKind.PLUGIN,
            terminal=TerminalState.NONE if conversation.is_detached or not conversation.pid else TerminalState.ATTACHED,
            blocking_reason=Reason.NOT_FOREGROUND if self._was_suspended else None,
            key_bindings={Key.CLOSE_DIALOG: ESCAPE} if key_bindings.get(Key.CLOSE_DIALOG) == ESCAPE else {},
            mod_state=self._mod_state,
            is_input_undelivered=is_declined,
            accepts_messages=True,
        )
        return ObservationResult(observation, conversation)

    def execute_action(self, action: Action, config: Config) -> ActionResult:
        """Hand a message to the mod, or have the terminal proxy press Esc."""
        match action:
            case SendMessage():
                return self._sender.send_message(action)
            case PressKey(Key.CLOSE_DIALOG) if self._target.escape_pid:
                if sys.platform != "win32":
                    with suppress(OSError):
                        os.kill(self._target.escape_pid, signal.SIGUSR1)
        return ActionResult.EXECUTED

    def _get_mod_state(self) -> ModState:
        if (process := self.tracker.process) and not is_version_at_least(process.version, MIN_MOD_VERSION):
            return ModState.UNSUPPORTED
        if self._sender.is_listening():
            return ModState.LISTENING
        return ModState.NOT_LOADED if plugin.has_mod(self._record.config_dir) else ModState.NOT_INSTALLED

    def _has_session_ended(self, state: PolicyState) -> bool:
        return self._exit_watcher.has_exited() or self.tracker.conversation.is_in_background

    def _list_files(self, state: PolicyState) -> list[Path]:
        return [*self.tracker.list_files(), *([self.tracker.sessions_directory] if state.stage else [])]


class BackgroundJobBackend(PluginBackend):
    """The `Backend` for `claude --bg`, and after ←. Claude Code ends the job's process after an idle hour."""

    def __init__(self, record: SessionRecord, target: PluginTarget, job_id: str, reporter: Reporter) -> None:
        super().__init__(record, target)
        self._job_id, self._reporter = job_id, reporter
        self._claude_directory = paths.get_claude_directory(record.config_dir)
        self._job_file = paths.get_job_file(self._claude_directory, job_id)
        self._track_job_process()

    def observe_session(self, context: MonitorContext) -> ObservationResult:
        """Find the job's current process, which is a new one after each respawn, and observe it."""
        if self._exit_watcher.has_exited():
            self._track_job_process()
        return super().observe_session(context)

    def execute_action(self, action: Action, config: Config) -> ActionResult:
        """Also respawn the job, which keeps its ID, its conversation and its flags."""
        if not isinstance(action, RespawnJob):
            return super().execute_action(action, config)
        try:
            program, cwd = programs.find_claude(), self.tracker.conversation.cwd or self._record.cwd
            options = {"cwd": cwd, "env": programs.build_claude_environment(program), "stdout": subprocess.DEVNULL}
            processes.run_command([program, "respawn", self._job_id], COMMAND_TIMEOUT_SECONDS, **options)
        except (RestarterError, OSError, subprocess.SubprocessError) as error:
            self._reporter.log_line(f"could not respawn background job {self._job_id} ({type(error).__name__})")
        return ActionResult.UNKNOWN

    def _track_job_process(self) -> None:
        running = claude_processes.list_open_processes(self._claude_directory)
        pid = next((process.pid for process in running if process.job_id == self._job_id), None)
        self.tracker.track_process(pid)
        self.process_details = replace(self.process_details, pid=pid)
        self._exit_watcher.close()
        self._exit_watcher = processes.ExitWatcher(pid)

    def _get_mod_state(self) -> ModState:
        """Respawning a job that a terminal shows would lose the draft there."""
        state, process = super()._get_mod_state(), self.tracker.process
        is_unloaded = process is None or (process.is_detached and not mod.is_loaded(process))
        return ModState.NEEDS_RESPAWN if state is ModState.NOT_LOADED and is_unloaded else state

    def _has_session_ended(self, state: PolicyState) -> bool:
        """Without a process, the session lasts while a message is pending, until `claude stop` or `claude rm`."""
        if not self._exit_watcher.has_exited():
            return False
        is_pending = bool(state.pending_resume or state.queue_failure or state.launched_at)
        is_pending |= state.status.state in PENDING_STATES
        with suppress(RestarterError):
            return files.read_json_object(self._job_file).get("state") in ("stopped", None) or not is_pending
        return not is_pending

    def _list_files(self, state: PolicyState) -> list[Path]:
        return [*super()._list_files(state), self._job_file]
