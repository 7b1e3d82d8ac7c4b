"""Which instance of a conversation may resume it.

A working instance has priority, then a visible one, and then the most recently used one.
"""

from claude_restarter.claude.stops import Stop
from claude_restarter.policy import retry
from claude_restarter.policy.observation import PANE_KINDS, Instance, Observation
from claude_restarter.policy.reasons import Reason
from claude_restarter.policy.state import Cancelled, PendingResume, Sent, Stage, Standby


def find_preferred_instance(observation: Observation) -> Instance | None:
    """Return the peer that owns the resume; None if this instance does."""
    return _find_outranking_peer(observation, [peer for peer in observation.shared.peers if _is_candidate(peer)])


def find_queue_owner(observation: Observation) -> Instance | None:
    """Return the peer that owns the queue, whether or not it is stopped; None if this instance does."""
    return _find_outranking_peer(observation, [peer for peer in observation.shared.peers if not peer.is_outdated])


def is_superseded(observation: Observation) -> bool:
    """Return whether the user has reopened this pane's conversation in a visible instance that has a pending resume."""
    owner = find_preferred_instance(observation)
    return bool(owner and owner.is_visible and owner.pending_resume and observation.backend_kind in PANE_KINDS)


def find_peer_resume(stop: Stop, observation: Observation) -> PendingResume | None:
    """Return a peer's pending resume for `stop`."""
    resumes = [peer.pending_resume for peer in observation.shared.peers if _is_candidate(peer)]
    return next((resume for resume in resumes if resume and retry.is_same_stop(resume.stop, stop)), None)


def is_cancel_notice_from_peer(stop: Stop, observation: Observation) -> bool:
    """Return whether an "auto-continue cancelled" notice for `stop` would be due to a peer's Esc, not the user's."""
    resumes = [peer.pending_resume for peer in observation.shared.peers]
    stopped_at = observation.shared.countdown_stopped_at
    has_peer_resume = any(resume and retry.is_same_stop(resume.stop, stop) for resume in resumes)
    return has_peer_resume or (stopped_at is not None and stopped_at >= stop.at)


def is_cancelled_by_user(stage: Stage) -> bool:
    """Return whether `stage` results from a `cancel` request, or from the user cancelling auto-continue."""
    return stage in (Cancelled(Reason.CANCELLED), Cancelled(Reason.AUTO_CONTINUE_CANCELLED))


def _is_candidate(instance: Instance) -> bool:
    """Return whether `instance` competes for ownership of the resume."""
    if instance.is_working or instance.session_id is None:
        return instance.is_working or not instance.is_outdated
    stage = instance.pending_resume.stage if instance.pending_resume else None
    return stage is not None and (is_cancelled_by_user(stage) or not isinstance(stage, Standby | Cancelled))


def _find_outranking_peer(observation: Observation, peers: list[Instance]) -> Instance | None:
    own_rank = _get_rank(observation.shared.instance)
    return max((peer for peer in peers if _get_rank(peer) > own_rank), key=_get_rank, default=None)


def _get_rank(instance: Instance) -> tuple[bool, bool, float, str]:
    has_sent = instance.pending_resume is not None and isinstance(instance.pending_resume.stage, Sent)
    return instance.is_working or has_sent, instance.is_visible, instance.used_at, instance.session_id or ""
