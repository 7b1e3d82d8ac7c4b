"""A resume that an earlier monitor stored as `Sent`, and may have been killed before it wrote to the mod."""

import json
import time
from copy import replace
from types import SimpleNamespace

import pytest
from store.fixtures import PENDING_RESUME, state_directory

from claude_restarter.backends.mod_sender import ModSender
from claude_restarter.claude.tracking import Conversation
from claude_restarter.claude.transcript import Transcript
from claude_restarter.monitor import mod
from claude_restarter.policy.state import PolicyState, SendMessage, Sent

__all__ = ["state_directory"]
pytestmark = pytest.mark.usefixtures("state_directory")
EXPIRED_SECONDS = mod.ACCEPT_TIMEOUT_SECONDS + 1


def create_sender(prompted_at=0):
    process = SimpleNamespace(conversation_id="abc", pid=None)
    return ModSender(
        SimpleNamespace(process=process, conversation=Conversation(transcript=Transcript(prompted_at=prompted_at)))
    )


def build_state(age_seconds=EXPIRED_SECONDS):
    return PolicyState(pending_resume=replace(PENDING_RESUME, stage=Sent(time.time() - age_seconds)))


@pytest.mark.parametrize(
    ("report", "report_age_seconds", "is_undelivered"),
    [
        pytest.param({}, 0, True, id="never read"),
        pytest.param({"acceptedId": "old"}, 3600, True, id="earlier message accepted"),
        pytest.param({"acceptedId": "new", "declinedId": "new"}, 5, True, id="declined"),
        pytest.param({"acceptedId": "new", "declinedId": "old"}, 5, False, id="accepted"),
    ],
)
def test_inherited_resume_is_undelivered_unless_the_mod_accepted_it(report, report_age_seconds, is_undelivered):
    path, reported_at = mod.get_report_path("abc"), time.time() - report_age_seconds
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(report | {"acceptedAt": reported_at}))
    assert create_sender().is_inherited_resume_undelivered(build_state()) is is_undelivered


def test_inherited_resume_is_not_repeated_before_it_expires_or_after_its_turn_began():
    assert not create_sender().is_inherited_resume_undelivered(build_state(age_seconds=0))
    assert not create_sender(PENDING_RESUME.stop.at + 1).is_inherited_resume_undelivered(build_state())


def test_own_resume_needs_no_acknowledgement():
    sender = create_sender()
    sender.send_message(SendMessage("Continue", True))
    assert not sender.is_inherited_resume_undelivered(build_state())
