"""A small form of `benchmarks/week.py`."""

from support.week import Scenario, run_simulation, sum_counts


def test_each_message_and_resume_arrives_once_through_limits_and_kills():
    scenario = Scenario(session_count=4, day_count=1, seed=1, exit_probability=0.3, kill_probability=0.35)
    counts = run_simulation(scenario).counts
    assert counts["messages received"] and counts["resumes received"] and sum_counts(counts, "stops: ")
    assert counts["kills: between claim and send"] and counts["kills: between send and acknowledgement"]
