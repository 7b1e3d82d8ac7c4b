import time

import pytest

from claude_restarter.monitor.mod import ACCEPT_TIMEOUT_SECONDS, ModReport, Submission

EXPIRED_SECONDS = ACCEPT_TIMEOUT_SECONDS + 1


@pytest.mark.parametrize(
    ("report", "age_seconds", "is_resume", "is_undelivered"),
    [
        pytest.param(ModReport(), 0, False, False, id="not read yet"),
        pytest.param(ModReport(), EXPIRED_SECONDS, False, True, id="never read"),
        pytest.param(ModReport(accepted_id="old"), EXPIRED_SECONDS, False, True, id="earlier message accepted"),
        pytest.param(ModReport(accepted_id="new"), EXPIRED_SECONDS, False, False, id="accepted"),
        pytest.param(ModReport(), EXPIRED_SECONDS, True, False, id="resume needs no acknowledgement"),
        pytest.param(ModReport(accepted_id="new", declined_id="new"), 0, False, True, id="follow-up declined"),
        pytest.param(ModReport(accepted_id="new", declined_id="new"), 0, True, True, id="resume declined"),
        pytest.param(ModReport(declined_id="old"), 0, True, False, id="earlier message declined"),
    ],
)
def test_submission_is_undelivered_only_when_certain(report, age_seconds, is_resume, is_undelivered):
    assert (
        Submission("new", "conversation", is_resume, time.monotonic() - age_seconds).is_undelivered(report)
        is is_undelivered
    )
