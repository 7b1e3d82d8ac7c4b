import pytest

from claude_restarter.claude.arguments import Arguments, serialize_options
from claude_restarter.claude.budget import BudgetLimits, ConsumedBudget, add_attempt, aggregate_results
from claude_restarter.claude.summary import Response, TranscriptSummary

DENIAL = {"tool_name": "Bash", "tool_use_id": "a", "tool_input": {"command": "private"}}


def build_result(cost, **fields):
    models = {"m": {"costUSD": cost, "contextWindow": 200}}
    return {"num_turns": 2, "total_cost_usd": cost, "usage": {"input_tokens": 10}, "modelUsage": models} | fields


def build_cost_state(cost):
    return {"total_cost_usd": cost, "modelUsage": {"m": {"costUSD": cost}}}


def build_responses(*timestamps):
    return {str(timestamp): Response(timestamp, {"output_tokens": 10}, True) for timestamp in timestamps}


@pytest.mark.parametrize(
    ("carried", "last_cost"), [({}, 2), (build_cost_state(11), 13)], ids=["per process", "carried over"]
)
def test_carried_cost_is_counted_once(carried, last_cost):
    consumed = add_attempt(
        ConsumedBudget(0),
        TranscriptSummary(initial_cost=build_cost_state(10)),
        [build_result(11, is_error=True, permission_denials=[DENIAL])],
    )
    assert (consumed.usd, consumed.turns) == (1, 1)
    total = aggregate_results(
        consumed.totals, [build_result(last_cost, permission_denials=[])], TranscriptSummary(initial_cost=carried)
    )
    assert total == build_result(13, num_turns=3, usage={"input_tokens": 20}, permission_denials=[DENIAL])


def test_cost_is_not_summed_across_results_of_one_process():
    assert aggregate_results({}, [build_result(3), build_result(3)], TranscriptSummary()) == build_result(
        3, num_turns=4, usage={"input_tokens": 20}
    )


@pytest.mark.parametrize(
    ("summary", "usd"),
    [
        (
            TranscriptSummary(
                initial_cost=build_cost_state(5), final_cost=build_cost_state(7), responses=build_responses(1)
            ),
            2,
        ),
        (TranscriptSummary(used_usd=2, used_usd_at=3, responses=build_responses(1, 2)), 2),
        (TranscriptSummary(used_usd=2, used_usd_at=3, responses=build_responses(1, 2, 4)), 3),
        (TranscriptSummary(used_usd=0, used_usd_at=0, responses=build_responses(1)), None),
        (TranscriptSummary(responses=build_responses(1)), None),
        (TranscriptSummary(), 0),
        (None, None),
    ],
    ids=["at exit", "before the request", "later response", "no price", "not recorded", "no work", "no transcript"],
)
def test_cost_without_result_is_derived_from_transcript(summary, usd):
    consumed = add_attempt(ConsumedBudget(0), summary, [])
    assert consumed.usd == usd
    assert add_attempt(consumed, summary, []) == consumed


def test_limits_are_reduced_by_consumed_budget():
    limits = BudgetLimits(Arguments(["--max-budget-usd=0.50"]).options, {"CLAUDE_CODE_MAX_TURNS": "4"})
    assert serialize_options(limits.build_remaining_options(ConsumedBudget(0, True, 3, 0.1 + 0.2))) == [
        "--max-turns",
        "1",
        "--max-budget-usd",
        "0.2",
    ]
    assert limits.find_exhausted_limit(ConsumedBudget(0, True, 3, 0.4)) is None
    assert limits.find_exhausted_limit(ConsumedBudget(0, True, 4, 0.4)) == "--max-turns"
    assert limits.list_unknown_limits(ConsumedBudget(0, True, 3, None)) == ["--max-budget-usd"]
    assert (
        limits.format_result(limits.parse_result("Error: Exceeded USD budget (0.2)"))
        == "Error: Exceeded USD budget (0.5)"
    )
    assert (
        BudgetLimits(Arguments(["--max-turns", "0"]).options, {}).build_remaining_options(ConsumedBudget(0, True, 3))
        == []
    )


def test_denied_tool_input_is_redacted_and_restored():
    consumed = ConsumedBudget(0, totals={"permission_denials": [DENIAL]})
    assert "private" not in repr(consumed.redact_inputs())
    assert consumed.redact_inputs().restore_inputs({"a": {"command": "private"}}) == consumed
