"""Accounting across the attempts of one `claude -p`, so that its limits and its result cover the whole task."""

import math
from collections.abc import Iterable, Mapping
from copy import replace
from functools import reduce
from typing import Any

from msgspec import Struct

from claude_restarter.claude.arguments import Option, get_option_value
from claude_restarter.claude.summary import JsonObject, Response, TranscriptSummary

DENIALS_KEY = "permission_denials"
MAX_TURNS_FLAG, MAX_BUDGET_FLAG = "--max-turns", "--max-budget-usd"
_COST_KEY = "total_cost_usd"
# A process prints several results if background agents wake it. These fields cover one result each.
_PER_RESULT_KEYS = ("num_turns", "duration_ms", "usage", DENIALS_KEY)
# These fields are cumulative over the process, or over the whole conversation.
_CUMULATIVE_KEYS = (_COST_KEY, "duration_api_ms", "modelUsage", "subagent_stats", "safety_stops")
_MAXIMUM_KEYS = {"contextWindow", "maxOutputTokens", "max_depth"}
# The price of each token type relative to an input token. The ratios are nearly the same for all models.
_PRICES = {"input_tokens": 1, "cache_creation_input_tokens": 2, "cache_read_input_tokens": 0.1, "output_tokens": 5}
_ERROR_TEXTS = {
    "error_during_execution": "Execution error",
    "error_max_structured_output_retries": "Error: Failed to provide valid structured output after maximum retries",
}
_STOP_KEYS = ("result", "api_error", "api_error_status", "api_error_type", "structured_output")


class _LimitResult(Struct, frozen=True):
    """How Claude Code reports a reached limit. `error` (JSON) and `text` are templates for the limit's value."""

    subtype: str
    reason: str
    error: str
    text: str


_LIMIT_RESULTS = {
    MAX_TURNS_FLAG: _LimitResult(
        "error_max_turns", "max_turns", "Reached maximum number of turns ({})", "Error: Reached max turns ({})"
    ),
    MAX_BUDGET_FLAG: _LimitResult(
        "error_max_budget_usd", "budget_exhausted", "Reached maximum budget (${})", "Error: Exceeded USD budget ({})"
    ),
}


class ConsumedBudget(Struct, frozen=True):
    """The usage of a task over all attempts. An amount is None if Claude Code did not report it."""

    started_at: float  # The Unix time when the latest attempt started.
    is_counted: bool = False  # The totals include the latest attempt.
    turns: int | None = 0
    usd: float | None = 0.0
    totals: dict[str, Any] = {}  # As the fields of a result event.

    def redact_inputs(self) -> ConsumedBudget:
        """Return a copy without the inputs of denied tool calls, which are conversation text."""
        keys = ("tool_name", "tool_use_id")
        return self._replace_denials({key: denial.get(key) for key in keys} for denial in self.denials)

    def restore_inputs(self, inputs: dict[str, Any]) -> ConsumedBudget:
        """Return a copy whose denied tool calls have their `inputs`, which are keyed by tool call id."""
        denials = ({"tool_input": inputs.get(call["tool_use_id"], {})} | call for call in self.denials)
        return self._replace_denials(denials)

    @property
    def denials(self) -> list[dict[str, Any]]:
        """The denied tool calls in `report`."""
        return list(self.totals.get(DENIALS_KEY, []))

    def _replace_denials(self, denials: Iterable[dict[str, Any]]) -> ConsumedBudget:
        return replace(self, totals=self.totals | {DENIALS_KEY: list(denials)}) if self.denials else self


class BudgetLimits:
    """The turn and cost limits of a task, keyed by flag name."""

    def __init__(self, options: list[Option], environment: Mapping[str, str]) -> None:
        turns = get_option_value(options, MAX_TURNS_FLAG) or environment.get("CLAUDE_CODE_MAX_TURNS")
        usd = get_option_value(options, MAX_BUDGET_FLAG)
        limits = {MAX_TURNS_FLAG: _parse_number(turns), MAX_BUDGET_FLAG: _parse_number(usd)}
        self._limits = {name: limit for name, limit in limits.items() if 0 < limit < math.inf}

    def list_unknown_limits(self, consumed: ConsumedBudget) -> list[str]:
        """Return the flags of the limits whose amount in `consumed` is unknown."""
        return [name for name in self._limits if _get_usage(consumed, name) is None]

    def find_exhausted_limit(self, consumed: ConsumedBudget) -> str | None:
        """Return the flag of a limit that `consumed` has reached, or None."""
        return next((name for name, remaining in self._compute_remaining(consumed).items() if remaining <= 0), None)

    def build_remaining_options(self, consumed: ConsumedBudget) -> list[Option]:
        """Return the options that restrict the next attempt to the budget that remains after `consumed`."""
        return [Option(name, [_format_number(amount)]) for name, amount in self._compute_remaining(consumed).items()]

    def build_limit_result(self, name: str, result: JsonObject) -> JsonObject:
        """Convert `result` to the result that Claude Code prints when it reaches the limit `name`."""
        template = _LIMIT_RESULTS[name]
        errors = [template.error.format(_format_number(self._limits[name]))]
        fields = {"type": "result", "subtype": template.subtype, "is_error": True, "terminal_reason": template.reason}
        return {key: value for key, value in result.items() if key not in _STOP_KEYS} | fields | {"errors": errors}

    def restore_limit_message(self, result: JsonObject) -> JsonObject:
        """Return `result` with the task's limit in its error message, instead of the attempt's reduced limit."""
        name = self.find_reached_limit(result)
        if name and result.get("errors"):
            return result | {"errors": self.build_limit_result(name, {})["errors"]}
        return result

    def format_result(self, result: JsonObject) -> str:
        """Return the output of the text format for `result`."""
        if name := self.find_reached_limit(result):
            return _LIMIT_RESULTS[name].text.format(_format_number(self._limits[name]))
        return _ERROR_TEXTS.get(result.get("subtype", "")) or str(result.get("result", "")).removesuffix("\n") + "\n"

    def parse_result(self, text: str) -> JsonObject | None:
        """Return the result for `text`, an output of the text format, or None unless it reports a reached limit."""
        prefix = text.rpartition("(")[0]
        names = [name for name in self._limits if prefix == _LIMIT_RESULTS[name].text.removesuffix("({})")]
        return self.build_limit_result(names[0], {}) if names else None

    def find_reached_limit(self, result: JsonObject) -> str | None:
        """Return the flag of the limit that `result` reports as reached, or None."""
        return next((name for name in self._limits if _LIMIT_RESULTS[name].subtype == result.get("subtype")), None)

    def _compute_remaining(self, consumed: ConsumedBudget) -> dict[str, float]:
        return {name: round(limit - (_get_usage(consumed, name) or 0), 9) for name, limit in self._limits.items()}


def add_attempt(
    consumed: ConsumedBudget, summary: TranscriptSummary | None, results: list[JsonObject]
) -> ConsumedBudget:
    """Return `consumed` plus the latest attempt, which ended early. `summary` is None without a transcript."""
    if consumed.is_counted:
        return consumed
    known_summary = summary or TranscriptSummary()
    usd = _compute_cost(known_summary, results) if summary or results else None
    result = _exclude_rejected_request(_merge_results(results)) if results else _build_result(known_summary, usd)
    # `num_turns` counts each tool call of a turn, so it is an upper bound.
    turns = summary.turns if summary and summary.prompt else result.get("num_turns") if results else None
    total = aggregate_results(consumed.totals, [result], known_summary)
    report = {key: total[key] for key in _PER_RESULT_KEYS + _CUMULATIVE_KEYS if key in total}
    turns, usd = _add_optional(consumed.turns, turns), _add_optional(consumed.usd, usd)
    return ConsumedBudget(consumed.started_at, True, turns, usd, report)


def aggregate_results(earlier_totals: JsonObject, results: list[JsonObject], summary: TranscriptSummary) -> JsonObject:
    """Merge the `results` of an attempt and the `earlier_totals` of previous attempts into one result."""
    result = _merge_results(results)
    if not earlier_totals:
        return result
    carried = _get_carried_cost(summary, result)
    current = {key: _add_json(result.get(key), carried.get(key), -1) for key in earlier_totals}
    return result | {key: _add_json(earlier_totals[key], current[key]) for key in earlier_totals}


def _merge_results(results: list[JsonObject]) -> JsonObject:
    keys = [key for key in _PER_RESULT_KEYS if key in results[-1]]
    sums = {key: reduce(_add_json, [result.get(key) for result in results]) for key in keys}
    return results[-1] | sums | ({"result_index": 0} if "result_index" in results[-1] else {})


def _exclude_rejected_request(result: JsonObject) -> JsonObject:
    """Subtract the rejected request from `num_turns` in `result`, because the next attempt repeats it."""
    turns = result.get("num_turns")
    return result | {"num_turns": turns - 1} if turns and result.get("is_error") else result


def _get_carried_cost(summary: TranscriptSummary, result: JsonObject) -> JsonObject:
    """Return the cost fields that `result` carries over from before its process started."""
    return summary.initial_cost if result.get(_COST_KEY, 0) >= summary.initial_cost.get(_COST_KEY, 0) else {}


def _compute_cost(summary: TranscriptSummary, results: list[JsonObject]) -> float | None:
    """Return the cost in USD of one process and its subagents, or None if it is unknown."""
    if summary.final_cost:
        return float(summary.final_cost[_COST_KEY] - _get_carried_cost(summary, summary.final_cost).get(_COST_KEY, 0))
    estimate = _estimate_cost(summary)
    if estimate is not None and all(response.at <= summary.used_usd_at for response in summary.responses.values()):
        return estimate
    if results and _COST_KEY in results[-1]:
        return float(results[-1][_COST_KEY] - _get_carried_cost(summary, results[-1]).get(_COST_KEY, 0))
    return estimate if summary.responses else 0


def _estimate_cost(summary: TranscriptSummary) -> float | None:
    """Return the last recorded cost in USD, extrapolated to later responses by token weight, or None."""
    responses = summary.responses.values()
    priced_weight = sum(_weigh_tokens(response) for response in responses if response.at <= summary.used_usd_at)
    unpriced_weight = sum(_weigh_tokens(response) for response in responses if response.at > summary.used_usd_at)
    if summary.used_usd is None or not unpriced_weight:
        return summary.used_usd
    return summary.used_usd * (1 + unpriced_weight / priced_weight) if priced_weight else None


def _weigh_tokens(response: Response) -> float:
    return sum(_parse_number(response.usage.get(key)) * price for key, price in _PRICES.items())


def _build_result(summary: TranscriptSummary, usd: float | None) -> JsonObject:
    """Build the totals from `summary` for a process that printed no result."""
    responses = [response for response in summary.responses.values() if response.is_main_thread]
    cost = summary.final_cost or summary.initial_cost | {_COST_KEY: summary.initial_cost.get(_COST_KEY, 0) + (usd or 0)}
    return {
        "num_turns": len(responses),
        "duration_ms": max((round((response.at - summary.since) * 1000) for response in responses), default=0),
        "usage": reduce(_add_json, [response.usage for response in responses], {}),
        **cost,
    }


def _add_json(old: Any, new: Any, sign: int = 1) -> Any:
    """Return `old + sign * new` for JSON values, recursing into objects and merging lists."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _add_field(key, old.get(key), value, sign) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        return old + [item for item in new if item not in old]
    if type(old) in (int, float) and type(new) in (int, float):
        return old + sign * new
    return old if new is None or sign < 0 else new


def _add_field(key: str, old: Any, new: Any, sign: int) -> Any:
    return max(old or 0, new or 0) if key in _MAXIMUM_KEYS else _add_json(old, new, sign)


def _add_optional(first: Any, second: Any) -> Any:
    return None if first is None or second is None else first + second


def _get_usage(consumed: ConsumedBudget, name: str) -> float | None:
    return consumed.turns if name == MAX_TURNS_FLAG else consumed.usd


def _parse_number(value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError:
        return 0


def _format_number(number: float) -> str:
    return f"{number:.9f}".rstrip("0").removesuffix(".")
