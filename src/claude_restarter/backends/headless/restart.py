"""How a `claude -p` is started again: with the permissions that it had, and with what is left of its budget."""

import os
from collections.abc import Sequence
from copy import replace

from claude_restarter.backends.headless.child import JSON_OUTPUT, apply_options, is_persistent, needs_json_output
from claude_restarter.claude import budget, permissions
from claude_restarter.claude.arguments import (
    CONVERSATION_OPTIONS,
    Arguments,
    Option,
    remove_options,
    replace_options,
    serialize_options,
)
from claude_restarter.claude.budget import BudgetLimits, ConsumedBudget
from claude_restarter.claude.summary import JsonObject, TranscriptSummary
from claude_restarter.monitor.transcripts import add_unrecorded_denials, load_summary
from claude_restarter.store.records import RestartOptions
from claude_restarter.system.commands import Command

_RELATIVE_CONVERSATION_OPTIONS = "--continue", "--from-pr"  # These can mean another conversation later.


class RestartPlanner:
    """Tracks the options and the budget of the task `command` over its attempts.

    `consumed`, `last_summary` and `turn_options` are given for a task that an earlier process began.
    """

    def __init__(
        self,
        command: Command,
        consumed: ConsumedBudget | None = None,
        last_summary: TranscriptSummary | None = None,
        turn_options: Sequence[Option] = (),
        needs_result: bool = False,
    ) -> None:
        self._command, self.arguments = command, Arguments(command.arguments)
        self.is_persistent, self.has_piped_input = is_persistent(command), not os.isatty(0)
        self.needs_json_output = needs_json_output(command, needs_result)
        self.config_dir = command.environment.get("CLAUDE_CONFIG_DIR") or None
        self.limits = BudgetLimits(self.arguments.options, command.environment)
        self.consumed = consumed or ConsumedBudget(0)
        self._options = self.arguments.select_persistent_options(prompt="")
        self._turn_options = list(turn_options)  # Set by a slash command or a skill, for the current turn.
        self._earlier_totals = self.consumed.totals  # Of the attempts before the latest.
        self._last_summary = last_summary or TranscriptSummary()
        option_files = [path for option in self._options for path in permissions.list_option_files(option)]
        self._option_files = list(filter(os.path.exists, option_files))

    @property
    def has_earlier_attempts(self) -> bool:
        """Whether the latest attempt is not the task's first."""
        return bool(self._earlier_totals)

    @property
    def has_relative_conversation(self) -> bool:
        """Whether the arguments choose the conversation by something other than its ID."""
        return self.arguments.has_option(*_RELATIVE_CONVERSATION_OPTIONS)

    def begin_attempt(self, started_at: float) -> None:
        """Count from the Unix time `started_at`."""
        self._earlier_totals = self.consumed.totals
        self.consumed = replace(self.consumed, started_at=started_at, is_counted=False)

    def load_summary(self, conversation_id: str | None) -> TranscriptSummary | None:
        """Return the summary of the latest attempt, or None if it has no transcript."""
        is_fork = self.arguments.has_option("--fork-session") and not (self.is_persistent and self.has_earlier_attempts)
        source_id = self.arguments.get_value("--resume") if is_fork else None
        return load_summary(self.config_dir, [source_id, conversation_id], self.consumed.started_at)

    def count_attempt(self, conversation_id: str | None, results: list[JsonObject]) -> None:
        """Add what the latest attempt consumed, once, and adopt the permissions with which it ended."""
        if self.consumed.is_counted:
            return
        summary = self.load_summary(conversation_id)
        self._last_summary = summary or TranscriptSummary()
        if not self.has_earlier_attempts:
            self._options = self.arguments.select_persistent_options(self.has_piped_input, self._last_summary.prompt)
        self._options = permissions.apply_mode(self._options, self._last_summary.recorded_mode)
        add_unrecorded_denials(self._last_summary, self.config_dir, self._options)
        self._turn_options = permissions.update_turn_options(self._turn_options, self._last_summary)
        self.consumed = budget.add_attempt(self.consumed, summary, results)

    def end_turn(self) -> None:
        """Drop the options that applied to one turn."""
        self._turn_options = []

    def find_problem(self) -> str | None:
        """Return why another attempt could do or spend more than the task may, or None."""
        if unknown_flags := self.limits.list_unknown_limits(self.consumed):
            return f"Claude Code did not report how much of {unknown_flags[0]} is left, so it is not resumed"
        required_paths = filter(None, [self._last_summary.worktree, *self._option_files])
        missing_path = next((path for path in required_paths if not os.path.exists(path)), None)
        return missing_path and f"{missing_path} no longer exists, and may have restricted Claude, so it is not resumed"

    def build_command(self, conversation_id: str, message: str) -> Command:
        """Return the next attempt: `message` in the conversation or, without a transcript, the whole task again."""
        arguments, budget_options = self.arguments, self.limits.build_remaining_options(self.consumed)
        resume_option = Option("--resume", [conversation_id])
        if self.is_persistent:
            options = replace_options(permissions.apply_turn_options(self._options, self._turn_options), budget_options)
            prompt = self._last_summary.failed_command or message
            return self._command.with_arguments([*serialize_options([resume_option, *options]), "--", prompt])
        if self.has_relative_conversation:
            options = [resume_option, *remove_options(arguments.options, *CONVERSATION_OPTIONS)]
            arguments = Arguments([*serialize_options(options), "--", *arguments.operands])
            budget_options.append(resume_option)
        return apply_options(self._command, arguments, budget_options + [JSON_OUTPUT] * self.needs_json_output)

    def build_restart_options(self, previous: RestartOptions, directory: str) -> RestartOptions:
        """Return `previous` with the current flags and budget, redacted for storage."""
        flags, dropped_flags = permissions.redact_options(self._options, directory)
        turn_flags, dropped_turn_flags = permissions.redact_options(self._turn_options, directory)
        return replace(
            previous,
            flags=tuple(flags),
            turn_flags=tuple(turn_flags),
            dropped_flags=tuple(dict.fromkeys([*previous.dropped_flags, *dropped_flags, *dropped_turn_flags])),
            budget=self.consumed.redact_inputs(),
        )

    def build_result(
        self, conversation_id: str | None, results: list[JsonObject], exhausted_limit: str | None
    ) -> JsonObject:
        """Return the whole task's result, from the `results` of its last attempt."""
        if results:
            summary = self.load_summary(conversation_id) or TranscriptSummary()
            result = budget.aggregate_results(self._earlier_totals, results, summary)
        else:
            result = {"session_id": conversation_id} | self.consumed.totals
        if exhausted_limit:
            return self.limits.build_limit_result(exhausted_limit, result)
        return self.limits.restore_limit_message(result)
