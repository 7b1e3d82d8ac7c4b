"""Recorded transcripts for each kind of stop, and the precedence of structured fields over error text."""

from datetime import UTC
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from claude_restarter.claude.stops import StopCause
from claude_restarter.claude.transcript import Transcript, apply_record, apply_schedule_record
from support.records import BANNER, build_answer, build_limit, build_prompt, build_record, build_system_record

TRANSCRIPTS_DIRECTORY = Path(__file__).parents[1] / "transcripts"
CAUSES = {
    "autocompact-limit": StopCause.FIVE_HOUR_LIMIT,
    "autocompact-529": StopCause.OVERLOADED,
    "autocompact-500": StopCause.SERVER_ERROR,
    "2.1.233-autocompact-limit": StopCause.SESSION_LIMIT,
    "manual-compact-limit": None,
    "agent-limit-main-busy": StopCause.SONNET_LIMIT,
    "agent-limit-main-idle": StopCause.SONNET_LIMIT,
    "2.1.233-agent-limit-main-busy": StopCause.SONNET_LIMIT,
    "agent-529-main-idle": None,
    "workflow-limit": StopCause.SONNET_LIMIT,
    "workflow-529": None,
    "teammate-auto": StopCause.SONNET_LIMIT,
    "teammate-auto-messaged": None,
    "stream-malformed": StopCause.BROKEN_STREAM,
    "stream-empty": StopCause.BROKEN_STREAM,
    "stream-error-event": StopCause.SERVER_ERROR,
    "stream-cut": StopCause.CONNECTION_LOST,
    "net-refused": StopCause.NO_CONNECTION,
    "wrap-up": StopCause.USAGE_LIMIT,
    "2.1.296-near-limit": StopCause.USAGE_LIMIT,
    "gateway-429-text": StopCause.THROTTLED,
    "gateway-503-text": StopCause.SERVER_ERROR,
    "gateway-spend-cap": StopCause.DAILY_LIMIT,
    "api-spend-cap": StopCause.USAGE_LIMIT,
    "limit-fable": StopCause.FABLE_LIMIT,
    "kind-daily-cap": StopCause.DAILY_LIMIT,
    "kind-seat-tier": StopCause.BLOCKED,
    "kind-member-disabled": StopCause.BLOCKED,
    "kind-group-zero": StopCause.BLOCKED,
    "kind-service-disabled": StopCause.BLOCKED,
    "kind-seat-tier-with-plan-limit": StopCause.FIVE_HOUR_LIMIT,
    "http-408": StopCause.SERVER_ERROR,
    "stream-max_tokens": StopCause.OUTPUT_TOO_LONG,
    "fallback-model": None,
    "notice-goal-limit": StopCause.WEEKLY_LIMIT,
}


def find_stop(*lines, zone=UTC):
    transcript = Transcript()
    for record in lines:
        transcript = apply_record(transcript, record, zone)
    return transcript.stop or transcript.unfinished_stop


def read_recorded_stop(name):
    return find_stop(
        *(TRANSCRIPTS_DIRECTORY / f"{name}.jsonl").read_bytes().splitlines(), zone=ZoneInfo("Europe/Dublin")
    )


@pytest.mark.parametrize("name", [path.stem for path in sorted(TRANSCRIPTS_DIRECTORY.glob("*.jsonl"))])
def test_recorded_transcript_yields_cause(name):
    stop = read_recorded_stop(name)
    assert (stop and stop.cause) is CAUSES[name]


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("gateway-429-text", 90),
        ("gateway-503-text", 90),
        ("autocompact-limit", 7188),
        ("workflow-limit", 199_951),
        ("kind-daily-cap", 7146),
    ],
)
def test_recorded_transcript_yields_reset_time(name, seconds):
    stop = read_recorded_stop(name)
    assert stop.resets_at - stop.at == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize(
    ("fields", "text", "cause"),
    [
        ({"error": "server_error"}, "API Error: words that we have never seen", StopCause.SERVER_ERROR),
        ({"error": "server_error"}, "API Error: 400 not logged in", StopCause.SERVER_ERROR),
        ({"error": "server_error"}, BANNER, StopCause.SERVER_ERROR),
        ({"error": "rate_limit"}, "API Error: words that we have never seen", StopCause.USAGE_LIMIT),
        ({"apiErrorParams": {"limit_kind": "member_disabled"}}, BANNER, StopCause.BLOCKED),
        ({"apiErrorParams": {"limit_kind": "daily_cap"}}, "Your account is disabled", StopCause.DAILY_LIMIT),
        ({"apiErrorParams": {"limit_kind": "model"}}, "No more for now", StopCause.MODEL_LIMIT),
        ({"apiErrorParams": {"limit_kind": "a new one"}}, "No more for now", StopCause.USAGE_LIMIT),
        ({"error": "invalid_request", "apiErrorParams": {"compaction_error": "odd"}}, "odd", StopCause.CONTEXT_FULL),
        (
            {"error": "unknown", "apiError": "dlp_request_denied"},
            "API Error: connection denied",
            StopCause.UNKNOWN_ERROR,
        ),
        ({"error": "a new one"}, "Something new", StopCause.UNKNOWN_ERROR),
        ({"error": None}, "Something new", StopCause.UNKNOWN_ERROR),
        ({"error": ["odd"], "apiErrorParams": "odd", "quotaLimits": 7}, "Something new", StopCause.UNKNOWN_ERROR),
        ({"error": ["odd"], "apiErrorParams": "odd", "quotaLimits": 7}, BANNER, StopCause.FIVE_HOUR_LIMIT),
    ],
)
def test_fields_override_text_and_every_error_yields_stop(fields, text, cause):
    assert find_stop(build_limit(2, text=text, **fields)).cause is cause


@pytest.mark.parametrize(
    "text",
    [
        f"<task-notification><status>completed</status><result><failures>[a] failed: {BANNER}</failures></result>",
        f"<task-notification><status>completed</status><summary>Agent failed: {BANNER}</summary>",
        f"Look at this: <task-notification><failures>[a] failed: {BANNER}</failures>",
        f'Another Claude session sent a message:\n{{"type":"idle_notification","result":"{BANNER}"}}',
    ],
)
def test_limit_quoted_by_agent_is_not_stop(text):
    assert find_stop(build_prompt(1), build_prompt(2, text), build_answer(3)) is None


def test_latest_reset_of_several_agents_is_used():
    failures = "\n".join(f"[{name}] failed: You've hit your limit · resets {name}pm (UTC)" for name in "263")
    assert find_stop(build_prompt(50_000, f"<task-notification><failures>{failures}</failures>")).resets_at == 18 * 3600


def test_wrap_up_for_user_budget_waits_full_window():
    note = build_prompt(2, "[The limit reached the 50% budget they set", isMeta=True, usageLimitNote="near_limit")
    assert find_stop(note, build_answer(3)).resets_at == 2 + 5 * 3600
    assert find_stop(note, build_prompt(3, "", isMeta=True, usageLimitNote="release"), build_answer(4)) is None


def test_scheduled_tasks_follow_create_fire_and_delete_records():
    def build_task(name, recurring):
        return build_prompt(
            5, toolUseResult={"id": name, "humanSchedule": "", "recurring": recurring, "maxAgeMs": 9000}
        )

    steps = [
        (build_task("once", False), {"once": float("inf")}),
        (build_task("loop", True), {"once": float("inf"), "loop": 14}),
        (build_system_record(6, subtype="scheduled_task_fire", taskId="once"), {"loop": 14}),
        (build_system_record(7, subtype="scheduled_task_fire", taskId="loop"), {"loop": 14}),
        (build_record("assistant", [{"type": "tool_use", "name": "CronDelete", "input": {"id": "loop"}}], 8), {}),
        (build_prompt(9, toolUseResult={"scheduledFor": 60_000}), {"wake-up": 60}),
        (b'{"humanSchedule": ', {"wake-up": 60}),
    ]
    tasks = {}
    for record, expected in steps:
        assert (tasks := apply_schedule_record(tasks, record)) == expected
