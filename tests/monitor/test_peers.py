"""The lock that keeps two instances of a conversation from sending at once."""

from claude_restarter.monitor.peers import ConversationLock


def test_conversation_lock_is_refused_until_holder_releases_it(state_directory):
    holder, contender = ConversationLock(), ConversationLock()
    assert (holder.acquire("abc"), contender.acquire("abc")) == (True, False)
    holder.acquire(None)
    assert (contender.acquire("abc"), holder.acquire("abc")) == (True, False)
    contender.acquire(None)
