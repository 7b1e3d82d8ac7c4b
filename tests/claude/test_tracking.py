"""Turn snapshots that combine the screen with the transcript."""

from datetime import UTC

import pytest

from claude_restarter.claude.screen import Focus
from claude_restarter.claude.tracking import Conversation, TranscriptTurnTracker, TurnState, TurnTracker
from claude_restarter.claude.transcript import Transcript, apply_record
from support.records import BANNER, build_answer, build_limit, build_prompt, build_record, build_system_record
from support.screens import build_capture, take_snapshot

STOPPED_CAPTURE = build_capture("❯ go", f"  ⎿  {BANNER}")
ANSWERED_CAPTURE = build_capture("❯ go", "", "● All done.")
FAILED_AGENT = f"Agent terminated early due to an API error: {BANNER}"


def build_conversation(*lines, **fields):
    transcript = Transcript()
    for record in lines:
        transcript = apply_record(transcript, record, UTC)
    return Conversation("id", transcript=transcript, **fields)


def build_tool_call(timestamp, tool):
    return build_record("assistant", [{"type": "tool_use", "name": tool}], timestamp)


def build_tool_result(timestamp, text, is_error):
    return build_record("user", [{"type": "tool_result", "content": text, "is_error": is_error}], timestamp)


def test_transcript_provides_stop_time_and_exact_reset():
    stop = take_snapshot(STOPPED_CAPTURE, 900, conversation=build_conversation(build_prompt(1), build_limit(2))).stop
    assert (stop.at, stop.resets_at) == (2, 54_030)


def test_unknown_text_is_limit_if_transcript_marks_it():
    capture = build_capture("❯ go", "", "● No more for now")
    assert (
        take_snapshot(capture, conversation=build_conversation(build_limit(2, text="No more for now"))).stop.resets_at
        == 54_030
    )


@pytest.mark.parametrize(
    "later_record",
    [
        build_prompt(3, "<command-name>/status</command-name>"),
        build_prompt(3, "<bash-input>ls</bash-input>"),
        build_prompt(3, "context", isMeta=True),
        build_prompt(3, isSidechain=True),
        *(text.encode() for text in ("", "{", "[]", '{"type": []}', '{"type": "user"}', "[" * 100_000)),
        b"\xff\xfe",
    ],
    ids=range(11),
)
def test_record_that_starts_no_turn_keeps_stop(later_record):
    assert build_conversation(build_limit(2), later_record).transcript.stop.at == 2


def test_auto_continue_starts_turn():
    auto_prompt = build_prompt(3, isMeta=True, origin={"kind": "auto-continuation"})
    assert (
        take_snapshot(STOPPED_CAPTURE, conversation=build_conversation(build_limit(2), auto_prompt, status="busy")).turn
        is TurnState.WORKING
    )


@pytest.mark.parametrize(
    ("capture", "status_at", "turn"),
    [
        (build_capture(), 1, TurnState.STOPPED),
        (build_capture(), 2.1, TurnState.STOPPED),
        (build_capture(), 3, TurnState.WORKING),
        (STOPPED_CAPTURE, 3, TurnState.STOPPED),
    ],
    ids=["before", "within status lag", "after", "after with visible banner"],
)
def test_busy_status_means_working_only_if_set_after_stop(capture, status_at, turn):
    assert (
        take_snapshot(capture, conversation=build_conversation(build_limit(2), status="busy", status_at=status_at)).turn
        is turn
    )


@pytest.mark.parametrize(
    ("last_row", "focus"), [("←/→ to switch · esc to close", Focus.USAGE_PANEL), ("more", Focus.INPUT)]
)
def test_usage_panel_above_input_box_has_focus(last_row, focus):
    panel = ["─" * 60, "  Settings  Status   Config   Usage   Stats", "  Estimated cost:  $0.0000", f"  {last_row}"]
    assert take_snapshot(build_capture("❯ go", f"  ⎿  {BANNER}", *panel)).screen.focus is focus


def test_permission_prompt_newer_than_capture_means_working():
    conversation = build_conversation(
        build_limit(2), build_prompt(3), build_tool_call(4, "Bash"), status="waiting", has_permission_prompt=True
    )
    assert take_snapshot(STOPPED_CAPTURE, conversation=conversation).turn is TurnState.WORKING


@pytest.mark.parametrize(
    ("lines", "interrupted_at"),
    [
        ([], 0),
        ([build_prompt(3)], 3),
        ([build_prompt(3), build_prompt(4, "[Request interrupted by user]")], 4),
        (
            [build_prompt(4, "[Request interrupted by user]"), build_prompt(5, promptSource="system"), build_answer(6)],
            4,
        ),
        ([build_prompt(4, "[Request interrupted by user]"), build_prompt(5), build_answer(6)], 0),
    ],
    ids=["not interrupted", "before response", "recorded", "then side turn", "then message"],
)
def test_interrupt_time_is_kept_until_next_message(lines, interrupted_at):
    tracker = TurnTracker()
    take_snapshot(
        build_capture("❯ another"),
        conversation=build_conversation(build_prompt(1), build_answer(2), *lines),
        tracker=tracker,
    )
    conversation = build_conversation(build_prompt(1), build_answer(2), *lines, status="idle")
    assert take_snapshot(ANSWERED_CAPTURE, conversation=conversation, tracker=tracker).interrupted_at == interrupted_at


def test_first_prompt_recorded_after_its_error_keeps_stop():
    assert take_snapshot(
        STOPPED_CAPTURE, conversation=build_conversation(build_limit(2), build_prompt(1.9), status="waiting")
    ).stop.is_recorded


def test_unknown_dialog_during_turn_is_permission_prompt():
    conversation = build_conversation(build_prompt(1), build_tool_call(2, "AskUserQuestion"), status="waiting")
    assert take_snapshot("─" * 60 + "\n Which one?", conversation=conversation).screen.focus is Focus.PERMISSION


def test_initial_banner_of_reopened_pane_is_inherited_without_transcript():
    tracker = TurnTracker(is_reopened=True)
    assert take_snapshot(STOPPED_CAPTURE, tracker=tracker).is_stop_inherited
    assert not take_snapshot(build_capture("❯ again", f"  ⎿  {BANNER}"), tracker=tracker).is_stop_inherited


def test_rewound_conversation_has_no_stop():
    assert (
        take_snapshot(ANSWERED_CAPTURE, conversation=build_conversation(build_prompt(1), build_limit(2))).turn
        is TurnState.ENDED
    )


def test_transcript_overrides_banner_unless_turn_is_unrecorded():
    conversation, tracker = build_conversation(build_prompt(1), build_answer(2)), TurnTracker()
    assert (
        take_snapshot(build_capture("❯ go", "", "● Like this:", f"  ⎿  {BANNER}"), conversation=conversation).stop
        is None
    )
    assert take_snapshot(STOPPED_CAPTURE, conversation=conversation, tracker=tracker).stop is None
    assert take_snapshot(
        build_capture("❯ on a full disk", f"  ⎿  {BANNER}"), conversation=conversation, tracker=tracker
    ).stop


def test_response_in_other_process_marks_pane_outdated_until_next_prompt():
    tracker, foreign_turn = TurnTracker(), (build_prompt(1), build_limit(2), build_prompt(50), build_answer(51))
    for lines, status_at in [
        (foreign_turn, 2),
        (foreign_turn, 60),
        ((*foreign_turn, build_prompt(70), build_limit(71)), 60),
    ]:
        conversation = build_conversation(*lines, status="idle", status_at=status_at)
        assert take_snapshot(STOPPED_CAPTURE, conversation=conversation, tracker=tracker).turn is TurnState.ELSEWHERE
    conversation = build_conversation(*foreign_turn, build_prompt(80), build_limit(81), status="idle", status_at=81)
    assert (
        take_snapshot(build_capture("❯ here", f"  ⎿  {BANNER}"), conversation=conversation, tracker=tracker).stop.at
        == 81
    )


def test_rendered_response_belongs_to_this_process_regardless_of_status():
    tracker = TurnTracker()
    take_snapshot(
        STOPPED_CAPTURE,
        conversation=build_conversation(build_prompt(1), build_limit(2), status="idle", status_at=2),
        tracker=tracker,
    )
    conversation = build_conversation(build_prompt(50), build_answer(51), status="idle", status_at=2)
    assert take_snapshot(ANSWERED_CAPTURE, conversation=conversation, tracker=tracker).turn is TurnState.ENDED


@pytest.mark.parametrize("text", ["All done.", "Deployed."])
def test_response_rendered_before_it_is_recorded_belongs_to_this_process(text):
    tracker, first_turn = TurnTracker(), (build_prompt(1), build_answer(2))
    take_snapshot(
        ANSWERED_CAPTURE, conversation=build_conversation(*first_turn, status="idle", status_at=2), tracker=tracker
    )
    for lines in (first_turn, (*first_turn, build_prompt(50), build_answer(51))):
        conversation = build_conversation(*lines, status="idle", status_at=2)
        capture = build_capture("❯ deploy", "", f"● {text}")
        assert take_snapshot(capture, now=52, conversation=conversation, tracker=tracker).turn is TurnState.ENDED


SCHEDULED_PROMPT = {"isMeta": True, "promptSource": "system", "scheduledTaskId": "a"}


@pytest.mark.parametrize(
    ("first", "second", "is_still_stopped"),
    [
        ({}, SCHEDULED_PROMPT, True),
        ({}, {"promptSource": "queued", "sentAtMs": 1500}, True),
        ({}, {"promptSource": "queued"}, True),
        ({}, {"promptSource": "queued", "sentAtMs": 2500}, False),
        ({}, {"promptSource": "typed"}, False),
        (SCHEDULED_PROMPT, SCHEDULED_PROMPT, False),
    ],
    ids=["scheduled", "queued before", "queued in 2.1.233", "queued after", "typed", "next loop iteration"],
)
def test_side_turn_does_not_clear_stop(first, second, is_still_stopped):
    lines = (build_prompt(1, **first), build_limit(2), build_prompt(60_000, **second), build_answer(60_001))
    assert (
        take_snapshot(ANSWERED_CAPTURE, conversation=build_conversation(*lines, status="busy")).is_answered
        is not is_still_stopped
    )
    assert bool(take_snapshot(ANSWERED_CAPTURE, conversation=build_conversation(*lines)).stop) is is_still_stopped
    assert (
        take_snapshot(
            ANSWERED_CAPTURE, conversation=build_conversation(*lines, build_prompt(60_002), build_answer(60_003))
        ).stop
        is None
    )


@pytest.mark.parametrize(
    ("footer", "opened_at", "expected"),
    [
        ("Continuing automatically at 3pm", 0, "COUNTING"),
        ("? for shortcuts", 0, "NONE"),
        ("", 0, "COUNTING"),
        ("", 9, "NONE"),
    ],
)
def test_stale_countdown_notice_is_ignored(footer, opened_at, expected):
    notice = build_system_record(2, content="Usage limit reached · set to continue automatically at 3pm")
    capture = build_capture("❯ go", f"  ⎿  {BANNER}", footer=footer)
    assert (
        take_snapshot(
            capture, conversation=build_conversation(build_limit(2), notice, opened_at=opened_at)
        ).auto_continue.name
        == expected
    )


@pytest.mark.parametrize("fields", [{"status": "waiting"}, {"is_in_background": True, "is_detached": True}])
def test_session_file_overrides_input_focus(fields):
    assert (
        take_snapshot(STOPPED_CAPTURE, conversation=build_conversation(build_limit(2), **fields)).screen.focus
        is Focus.OTHER_INPUT
    )


@pytest.mark.parametrize(
    ("lines", "status", "turn"),
    [
        ([build_tool_result(2, FAILED_AGENT, True), build_answer(3)], "idle", TurnState.STOPPED),
        ([build_tool_result(2, FAILED_AGENT, True), build_tool_call(3, "Bash")], "busy", TurnState.WORKING),
        ([build_tool_result(2, FAILED_AGENT, True), build_answer(3)], "busy", TurnState.STOPPED),
        ([build_tool_result(2, FAILED_AGENT, False), build_answer(3)], "idle", TurnState.ENDED),
        (
            [build_tool_result(40_000, FAILED_AGENT, True), build_tool_call(60_000, "Bash"), build_answer(60_001)],
            "idle",
            TurnState.STOPPED,
        ),
        (
            [build_tool_result(40_000, FAILED_AGENT, True), build_tool_call(60_000, "Agent"), build_answer(60_001)],
            "idle",
            TurnState.ENDED,
        ),
        (
            [build_tool_result(2, FAILED_AGENT, True), build_answer(3), build_prompt(4), build_answer(5)],
            "idle",
            TurnState.ENDED,
        ),
        (
            [build_prompt(2, "[Usage limit", isMeta=True, usageLimitNote="wrap_up"), build_answer(3)],
            "idle",
            TurnState.STOPPED,
        ),
    ],
    ids=[
        "subagent",
        "not yet idle",
        "only agents are busy",
        "quoted",
        "continued after reset",
        "agent restarted",
        "a new prompt",
        "wrapped up",
    ],
)
def test_limit_without_banner_stops_finished_turn(lines, status, turn):
    assert (
        take_snapshot(ANSWERED_CAPTURE, conversation=build_conversation(build_prompt(1), *lines, status=status)).turn
        is turn
    )


def test_wrap_up_notice_is_kept_until_next_prompt():
    tracker, hint = TurnTracker(), "esc to interrupt    Usage limit reached · wrapping up · limit resets 9:40pm"
    assert take_snapshot(build_capture("❯ go", footer=hint), 70_000, tracker=tracker).turn is TurnState.WORKING
    assert take_snapshot(ANSWERED_CAPTURE, 70_010, tracker=tracker).stop.resets_at == 78_000
    assert (
        take_snapshot(build_capture("❯ something else", "", "● Done."), 70_020, tracker=tracker).turn is TurnState.ENDED
    )


def test_custom_pattern_matches_only_last_turn_and_text_is_discarded():
    def matches_custom(text):
        return "quota" in text

    stop = take_snapshot(
        build_capture("❯ go", "", "● private quota, resets 3pm"), 50_000, matches_custom=matches_custom
    ).stop
    assert (stop.kind, stop.resets_at, "private" in stop.banner) == ("limit", 54_000, False)
    assert (
        take_snapshot(
            build_capture("❯ go", "", "● quota", "", "❯ quota", "", "● Fine."), matches_custom=matches_custom
        ).stop
        is None
    )


BLOCKED = build_system_record(300, content="UserPromptSubmit operation blocked by hook:\nno", preventContinuation=True)
STOPPED_BY_HOOK = build_system_record(300, content="Operation stopped by hook: no", preventContinuation=True)


@pytest.mark.parametrize(
    ("records", "rows"),
    [([BLOCKED], []), ([build_prompt(299, "again"), STOPPED_BY_HOOK], ["❯ again", "∷ Operation stopped"])],
)
def test_prompt_blocked_by_hook_leaves_work_stopped(records, rows):
    conversation = build_conversation(build_prompt(100), build_limit(101), *records)
    snapshot = take_snapshot(build_capture("❯ go", f"  ⎿  {BANNER}", *rows), 400, conversation=conversation)
    assert (snapshot.turn, snapshot.stop.at, snapshot.blocked_at, len(snapshot.prompts)) == (
        TurnState.STOPPED,
        101,
        300,
        1,
    )


def test_next_turn_clears_blocked_prompt():
    assert (
        build_conversation(build_prompt(100), build_limit(101), BLOCKED, build_prompt(400)).transcript.blocked_at == 0
    )


@pytest.mark.parametrize(("rewound_at", "turn"), [(1, TurnState.STOPPED), (3, TurnState.ENDED)])
def test_only_rewind_after_stop_removes_it(rewound_at, turn):
    conversation = build_conversation(build_prompt(1), build_limit(2), rewound_at=rewound_at)
    snapshot = take_snapshot(build_capture(), 900, conversation=conversation)
    assert (snapshot.turn, snapshot.is_rewound) == (turn, turn is TurnState.ENDED)


@pytest.mark.parametrize(
    ("last_record", "status", "menu_opened_at", "expected_focus"),
    [
        pytest.param(build_limit(20), "busy", 21, Focus.LIMIT_MENU, id="open"),
        pytest.param(build_limit(20), "busy", 0, Focus.INPUT, id="closed"),
        pytest.param(build_limit(20), "busy", 5, Focus.INPUT, id="reported by an earlier process"),
        pytest.param(build_limit(20), "idle", 21, Focus.INPUT, id="no background agent"),
        pytest.param(build_answer(20), "busy", 21, Focus.INPUT, id="no stop"),
    ],
)
def test_mod_report_shows_limit_menu_that_background_agent_hides(last_record, status, menu_opened_at, expected_focus):
    conversation = build_conversation(
        build_prompt(15), last_record, status=status, status_at=15, opened_at=10, menu_opened_at=menu_opened_at
    )
    assert TranscriptTurnTracker().take_snapshot(conversation, 60, UTC).screen.focus is expected_focus


@pytest.mark.parametrize(
    ("later_records", "is_paused"),
    [([], True), ([build_answer(30)], True), ([build_prompt(30)], False), ([build_limit(30)], False)],
    ids=["nothing", "side turn", "message", "limit"],
)
def test_pause_lasts_until_message_or_stop(later_records, is_paused):
    conversation = build_conversation(build_prompt(15), *later_records, paused_at=20)
    assert (conversation.pause is not None) is is_paused
