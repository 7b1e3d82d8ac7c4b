"""Deliver messages through the mod: all of them where there is no pane, and slash commands in a pane."""

import time

from claude_restarter.claude.messages import find_refusal, get_command_name
from claude_restarter.monitor import mod
from claude_restarter.monitor.backend import ActionResult
from claude_restarter.monitor.conversation import ConversationTracker
from claude_restarter.policy.state import Cancelled, PolicyState, SendMessage, Sent


class ModSender:
    """Hands one message at a time to the mod of the Claude Code that `tracker` follows."""

    def __init__(self, tracker: ConversationTracker) -> None:
        self._tracker = tracker
        self._submission: mod.Submission | None = None  # Until its outcome is known.
        self._has_sent_message = False

    def is_listening(self) -> bool:
        """Return whether the mod can receive a message now."""
        return self._tracker.process is not None and mod.find_pipe(self._tracker.process.pid) is not None

    def send_message(self, action: SendMessage) -> ActionResult:
        """Submit the message, unless it is a slash command that may not be run."""
        self._has_sent_message = True
        if (process := self._tracker.process) is None:
            return ActionResult.NOT_EXECUTED
        if name := get_command_name(action.message):
            if (sources := mod.request_commands(process)) is None:
                return ActionResult.NOT_EXECUTED
            if find_refusal(name, sources):
                self._tracker.record_refusal(name)
                return ActionResult.EXECUTED
        self._submission = mod.submit_message(process, action.message, action.is_resume)
        return ActionResult.UNKNOWN if self._submission else ActionResult.NOT_EXECUTED

    def check_submission(self, state: PolicyState) -> bool:
        """Return True, once, if the last message was not delivered."""
        if self._submission is None:
            return False
        is_undelivered = self._submission.is_undelivered(mod.read_report(self._submission.conversation_id))
        if is_undelivered or not isinstance(state.stage, Sent | Cancelled):
            self._submission = None
        return is_undelivered

    def is_inherited_resume_undelivered(self, state: PolicyState) -> bool:
        """Return whether an earlier monitor stored the resume as `Sent`, but the mod never read it or declined it."""
        resume, process = state.pending_resume, self._tracker.process
        if self._has_sent_message or not (process and resume and isinstance(resume.stage, Sent)):
            return False
        has_turn = self._tracker.conversation.transcript.prompted_at > resume.stop.at  # As after auto-continue.
        has_expired = time.time() > resume.stage.at + mod.ACCEPT_TIMEOUT_SECONDS
        report = mod.read_report(process.conversation_id)
        is_accepted = report.accepted_at > resume.stage.at - 1 and report.accepted_id != report.declined_id
        return has_expired and not (has_turn or is_accepted)
