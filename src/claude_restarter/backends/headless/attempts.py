"""The attempts of one headless task: relay each, determine how it ended, and start the next."""

import math
import os
import time
from contextlib import suppress

from claude_restarter.backends.headless.child import HeadlessChild, read_descriptors
from claude_restarter.backends.headless.restart import RestartPlanner
from claude_restarter.backends.headless.streams import (
    InputReplay,
    JsonAsTextRelay,
    JsonRelay,
    OutputRelay,
    OutputWriter,
    StreamRelay,
    TextRelay,
)
from claude_restarter.claude import patterns
from claude_restarter.claude.banners import parse_banner
from claude_restarter.claude.budget import DENIALS_KEY
from claude_restarter.claude.messages import CLEAR, COMPACTION_ERROR_PREFIX, CommandSources, get_command_name
from claude_restarter.claude.stops import Stop
from claude_restarter.claude.summary import JsonObject
from claude_restarter.claude.tracking import Conversation
from claude_restarter.claude.transcript import RecordKind
from claude_restarter.monitor import mod
from claude_restarter.monitor.claude_processes import CONVERSATION_ID
from claude_restarter.monitor.conversation import ConversationTracker
from claude_restarter.monitor.transcripts import load_denied_tools
from claude_restarter.policy.reasons import Reason
from claude_restarter.system.console import get_local_zone

ANSWER_DELAY_SECONDS = 1  # By then the transcript shows whether a limit lies behind a stream's result.
STARTUP_SECONDS = 2
STARTUP_INTERVAL_SECONDS, RUNNING_INTERVAL_SECONDS = 0.1, 2


class AttemptRunner:
    """Runs one attempt at a time. While one runs, this is the `Dispatcher` for its standard output."""

    def __init__(self, planner: RestartPlanner, tracker: ConversationTracker) -> None:
        self.planner, self.tracker = planner, tracker
        self.child: HeadlessChild | None = None
        self.relay: OutputRelay | None = None
        self.descriptor: int | None = None
        self.paused_until = 0.0
        self._writer, self._input_replay = OutputWriter(), InputReplay()
        self._descriptor_contents: dict[int, bytes] = {}
        self._cleared_id: str | None = None  # The conversation, if the latest attempt is a /clear.
        self._command_sources: CommandSources = {}  # They outlast /clear.
        self._flush_at = math.inf  # When a withheld answer is passed on, unless the task will continue.

    def begin_attempt(self, child: HeadlessChild) -> None:
        """Relay the streams of `child` from now on."""
        self.child, self.descriptor, self._descriptor_contents = child, child.stdout, child.descriptor_contents
        self.planner.begin_attempt(child.started_at)
        self.tracker.track_process(child.process.pid)
        self.relay = self.relay.create_successor() if self.relay else self._create_first_relay()
        if child.stdin is not None:
            self._input_replay.connect_pipe(child.stdin)

    def handle_read(self) -> bool:
        """Relay the available output. Return whether it has ended, or an answer is newly withheld."""
        assert self.relay and self.descriptor is not None
        # The session file is removed when Claude Code exits, so until it has been read, each chance counts.
        if not (self.tracker.conversation.cwd or self.relay.is_streaming):
            self.refresh_conversation()
        was_withholding = self.relay.is_withholding_answer
        if not self.relay.read_chunk(self.descriptor):
            self.descriptor = None
        if has_changed := self.relay.is_withholding_answer != was_withholding:
            self._flush_at = math.inf if was_withholding else time.monotonic() + ANSWER_DELAY_SECONDS
        return has_changed or self.descriptor is None

    def get_poll_timeout(self) -> float:
        """Return the seconds until the running attempt has to be checked again."""
        assert self.child
        # Without a transcript only the session file names the conversation, and it can be gone by the first output.
        needs_session_file = not (self.planner.is_persistent or self.tracker.conversation.cwd)
        is_starting = needs_session_file or time.time() - self.child.started_at < STARTUP_SECONDS
        return min(
            STARTUP_INTERVAL_SECONDS if is_starting else RUNNING_INTERVAL_SECONDS, self._flush_at - time.monotonic()
        )

    def check_attempt(self) -> tuple[int, Stop | None] | None:
        """Return the exit code of the attempt and the stop that ended it, or None while it runs."""
        assert self.child and self.relay
        if self.descriptor is None:
            exit_code, self.child, self._flush_at = self.child.wait_for_exit(), None, math.inf
            self.tracker.track_process(None)
            return exit_code, None if exit_code < 0 or self._writer.is_closed else self._find_stop(
                self.relay, exit_code
            )
        # If Claude Code lingers after a stream's result, the reader need not wait unless the task will continue.
        if time.monotonic() >= self._flush_at:
            self._flush_at = time.monotonic() + ANSWER_DELAY_SECONDS
            if not self._find_stop(self.relay, 0):
                self.relay.flush_withheld()
                self._flush_at = math.inf
        return None

    def refresh_conversation(self) -> Conversation:
        """Read Claude Code's files, for the conversation that the output names if it names one."""
        successor_id = self._cleared_id and mod.read_report(self._cleared_id).successor_id
        conversation_id = successor_id or (self.relay and self.relay.filter.conversation_id)
        if conversation_id and CONVERSATION_ID.fullmatch(conversation_id):
            self.tracker.switch_conversation(conversation_id)
        return self.tracker.refresh_conversation(get_local_zone())

    def is_conversation_known(self) -> bool:
        """Return whether the next attempt would be in the same conversation."""
        if self.planner.is_persistent:
            return self.tracker.conversation.id is not None
        return self.tracker.has_transcript or not self.planner.has_relative_conversation

    def has_reached_limit(self) -> bool:
        """Return whether Claude Code ended the last attempt at `--max-turns` or `--max-budget-usd`."""
        return any(map(self.planner.limits.find_reached_limit, self._list_results()))

    def find_missing_answer(self) -> Reason | None:
        """For an attempt that exited with code 0: return why the model did not answer, or None if it did.

        A slash command needs no answer. A hook that blocks a prompt prints its notice.
        """
        transcript, started_at = self.refresh_conversation().transcript, self.planner.consumed.started_at
        if self.relay is None or transcript.answered_at > started_at:
            return None
        if transcript.blocked_at > started_at or patterns.PROMPT_BLOCKED.search(self.relay.filter.answer):
            return Reason.RUN_BLOCKED
        has_output = self.relay.filter.answer or any(result.get("num_turns") for result in self._list_results())
        return None if has_output or self._is_slash_command() else Reason.RUN_UNANSWERED

    def find_denied_tools(self) -> list[str]:
        """Return the names of the tools whose calls were denied in the last attempt."""
        if results := self._list_results():
            return [str(denial.get("tool_name")) for result in results for denial in result.get(DENIALS_KEY) or []]
        if not self.planner.is_persistent:
            return []
        return load_denied_tools(
            self.planner.config_dir, self.refresh_conversation().id, self.planner.consumed.started_at
        )

    def count_attempt(self) -> None:
        """Subtract what the last attempt consumed from the budget of the next."""
        if self.relay:
            self.planner.count_attempt(self.refresh_conversation().id, self._list_results())

    def end_turn(self) -> None:
        """Prepare for a queued message, after the last attempt has finished its turn."""
        self.count_attempt()
        self.planner.end_turn()
        if self.relay:
            self.relay.end_turn()

    def list_commands(self) -> CommandSources:
        """Return the slash commands that the last turn had; none without the mod."""
        self._command_sources = mod.read_commands(self.tracker.conversation.id or "") or self._command_sources
        return self._command_sources

    def start_next_attempt(self, message: str) -> HeadlessChild:
        """Start Claude Code again with `message`, and return the child."""
        planner = self.planner
        command = planner.build_command(self.tracker.conversation.id or "", message)
        self._cleared_id = self.tracker.conversation.id if get_command_name(message) == CLEAR else None
        descriptor_contents = self._descriptor_contents or read_descriptors(planner.arguments)
        child = self.child = HeadlessChild(
            command, planner.is_persistent or planner.has_piped_input, descriptor_contents
        )
        if planner.is_persistent and child.stdin is not None:  # The input is part of the conversation already.
            os.close(child.stdin)
            child.stdin = None
        return child

    def finish_output(self, exhausted_limit: str | None, is_unanswered: bool) -> None:
        """Print what was withheld, for the whole task. `exhausted_limit` names the flag that allows no next attempt."""
        relay = self.relay or self._create_first_relay()
        results = relay.list_results() if self.planner.has_earlier_attempts or exhausted_limit or is_unanswered else []
        result = None
        if results or exhausted_limit:
            result = self.planner.build_result(self.refresh_conversation().id, results, exhausted_limit)
        relay.finish_output(result | {"is_error": True} if result and is_unanswered else result)

    def forward_signal(self, signal_number: int) -> None:
        """Pass a termination signal to the running attempt."""
        if self.child:
            with suppress(OSError):
                self.child.process.forward_signal(signal_number)
        self._writer.abort_write()

    def _list_results(self) -> list[JsonObject]:
        return self.relay.list_results() if self.relay else []

    def _is_slash_command(self) -> bool:
        """Return whether the last attempt's prompt was one."""
        summary = self.planner.load_summary(self.refresh_conversation().id)
        first_prompts = [] if self.planner.has_earlier_attempts else self.planner.arguments.operands
        return any(prompt.startswith("/") for prompt in [*first_prompts, (summary and summary.prompt) or ""])

    def _find_stop(self, relay: OutputRelay, exit_code: int) -> Stop | None:
        """Prefer the transcript: it is more exact than the output, and has the limits that print nothing."""
        printed, started_at = relay.filter, self.planner.consumed.started_at
        printed_stop = printed.find_stop(exit_code == 1 or printed.is_error, time.time(), get_local_zone())
        if not self.planner.is_persistent:
            return printed_stop
        if printed_stop and self.refresh_conversation().id is None:
            self.tracker.search_conversation(started_at, self._has_new_stop)
        transcript, pause = self.refresh_conversation().transcript, self.tracker.conversation.pause
        if pause and pause.at > started_at:  # Claude Code reports success.
            return pause
        if transcript.stop and transcript.stop.at > started_at and (exit_code == 1 or printed.reports_failure):
            return transcript.stop
        # Under load, Claude Code can record the last response before it has its stop reason.
        is_answered = transcript.last_record is RecordKind.ANSWER or (
            transcript.last_record is RecordKind.PROGRESS and exit_code == 0
        )
        if is_answered and transcript.answered_at > started_at and not printed.is_error:
            return None if relay.has_delivered_result or exit_code else transcript.implicit_stop
        return printed_stop or self._find_command_stop(printed.banner or "")

    def _find_command_stop(self, banner: str) -> Stop | None:
        """A built-in slash command such as /compact prints the banner, and reports success."""
        stop = parse_banner(
            banner.removeprefix(COMPACTION_ERROR_PREFIX), time.time(), get_local_zone(), is_recorded=True
        )
        if stop and banner.startswith(COMPACTION_ERROR_PREFIX) and self.refresh_conversation().id is None:
            self.tracker.search_conversation(self.planner.consumed.started_at, self._has_failed_command)
        return stop if stop and self._has_failed_command(self.refresh_conversation().id) else None

    def _has_new_stop(self, conversation_id: str) -> bool:
        stop = self.tracker.read_stop(conversation_id, get_local_zone())
        return stop is not None and stop.at > self.planner.consumed.started_at

    def _has_failed_command(self, conversation_id: str | None) -> bool:
        summary = self.planner.load_summary(conversation_id)
        return bool(summary and summary.failed_command)

    def _create_first_relay(self) -> OutputRelay:
        planner, output_format = self.planner, self.planner.arguments.get_value("--output-format")
        if planner.needs_json_output:
            return JsonAsTextRelay(self._writer, planner.limits)
        if output_format == "stream-json":
            return StreamRelay(self._writer, is_aggregated=planner.has_earlier_attempts)
        if output_format == "json":
            return JsonRelay(self._writer, planner.arguments.has_option("--verbose"))
        return TextRelay(self._writer, planner.limits)
