"""Serialization of the stored types."""

import msgspec
import pytest

from claude_restarter.claude.stops import Stop, StopCause
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import (
    Cancelled,
    InputCheckpoint,
    PendingResume,
    QueuedMessage,
    Ready,
    Scheduled,
    Sent,
    Stage,
    Standby,
    Status,
    Typing,
)
from support.model import round_trip

STAGES_BY_TAG = {
    "scheduled": Scheduled(),
    "ready": Ready(1.5),
    "typing": Typing(("go", " on"), 1, "n ", 2, 1.5),
    "sent": Sent(1.5, "go on"),
    "standby": Standby(Reason.SUPERSEDED),
    "cancelled": Cancelled(Reason.CANCELLED),
}


@pytest.mark.parametrize(("tag", "stage"), STAGES_BY_TAG.items())
def test_stage_round_trips_with_its_tag(tag, stage):
    resume = PendingResume(Stop(StopCause.USAGE_LIMIT, 1.5, 9.5), stage, 2.5, 3.5, attempt_count=4)
    assert msgspec.to_builtins(stage)["type"] == tag
    assert (round_trip(stage, Stage), round_trip(resume)) == (stage, resume)


@pytest.mark.parametrize(
    "value",
    [
        Status(),
        Status(SessionState.WAITING, Reason.NEXT_MESSAGE, 1.5),
        QueuedMessage("id", "text", 1.5),
        QueuedMessage("id", "text", 1.5, 2.5, 3.5),
        InputCheckpoint("goo", "n ", 2, "hash"),
    ],
)
def test_stored_type_round_trips(value):
    assert round_trip(value) == value


@pytest.mark.parametrize("timestamp", [-1.0, 1e11, float("nan"), float("inf")])
def test_out_of_range_timestamp_is_rejected(timestamp):
    for value in (Ready(timestamp), Status(due_at=timestamp)):
        with pytest.raises(msgspec.ValidationError):
            round_trip(value)
