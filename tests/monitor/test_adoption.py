import time
from copy import replace

import pytest
from store.fixtures import PENDING_RESUME, build_record

from claude_restarter.monitor.adoption import RELOAD_SECONDS, _is_wait_current
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Cancelled, Status
from claude_restarter.store.sessions import Lifecycle, StoredSession

LONG_AGO = -RELOAD_SECONDS - 60
CANCELLED_RESUME = replace(PENDING_RESUME, stage=Cancelled(Reason.CANCELLED))


@pytest.mark.parametrize(
    ("resume", "lifecycle", "closed_offset", "due_offset", "is_current"),
    [
        pytest.param(PENDING_RESUME, Lifecycle.ENDED, LONG_AGO, 3600, True, id="before the reset"),
        pytest.param(PENDING_RESUME, Lifecycle.ENDED, LONG_AGO, -60, True, id="just after the reset"),
        pytest.param(PENDING_RESUME, Lifecycle.ENDED, -60, LONG_AGO, True, id="just closed"),
        pytest.param(PENDING_RESUME, Lifecycle.ENDED, LONG_AGO, LONG_AGO, False, id="long after the reset"),
        pytest.param(PENDING_RESUME, Lifecycle.INTERRUPTED, LONG_AGO, LONG_AGO, False, id="interrupted long ago"),
        pytest.param(PENDING_RESUME, Lifecycle.OPEN, LONG_AGO, LONG_AGO, True, id="exit not noticed yet"),
        pytest.param(CANCELLED_RESUME, Lifecycle.ENDED, LONG_AGO, LONG_AGO, True, id="cancel is kept"),
        pytest.param(None, Lifecycle.OPEN, 0, 3600, False, id="no stop"),
    ],
)
def test_reopened_panel_inherits_only_current_wait(resume, lifecycle, closed_offset, due_offset, is_current):
    record = build_record(pending_resume=resume, status=Status(SessionState.WAITING, None, time.time() + due_offset))
    assert _is_wait_current(StoredSession(record, lifecycle, time.time() + closed_offset)) is is_current
