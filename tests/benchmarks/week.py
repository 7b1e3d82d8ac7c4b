"""30 sessions through a simulated week. For other sizes: `python -m benchmarks.week --days 45 --sessions 4`."""

import argparse
import time

from support.offline import isolate_network
from support.week import Scenario, run_simulation, sum_counts


def run_scenario(scenario):
    """Print a row for each day as it ends, then the totals. A violation raises `AssertionError`."""
    started_at = time.process_time()
    print(scenario)
    simulation = run_simulation(scenario, print_sample)
    counts = simulation.counts
    for name, count in sorted(counts.items()):
        print(f"{count:7} {name}")
    print(
        f"{counts['messages queued']} messages arrived once and in order, through {sum_counts(counts, 'stops: ')} stops"
        f" and {sum_counts(counts, 'kills: ')} kills; checksum {simulation.arrival_checksum:08x};"
        f" {time.process_time() - started_at:.0f} s of CPU"
    )


def print_sample(sample):
    """The last figures are the row counts of the tables. A figure of zero is omitted."""
    print(", ".join(f"{name} {value}" for name, value in sample.items() if value), flush=True)


def run_benchmarks(_round_count):
    run_scenario(Scenario())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=Scenario.day_count)
    parser.add_argument("--sessions", type=int, default=Scenario.session_count)
    parser.add_argument("--seed", type=int, default=Scenario.seed)
    options = parser.parse_args()
    isolate_network()
    run_scenario(Scenario(options.sessions, options.days, options.seed))
