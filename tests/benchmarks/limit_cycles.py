"""One real monitor process, in real tmux, through many short limits: `python -m benchmarks.limit_cycles [COUNT]`.

It covers what the simulated week does not: the pane backend, the notifier's threads and the sleep inhibitor.
"""

import json
import sys
import time

from benchmarks.fake_claude import LIMITED_PREFIX
from benchmarks.sessions import create_fake_claude_sandbox
from claude_restarter.config import Config
from support.offline import isolate_network

BATCH_SIZE = 10
MAX_RSS_GROWTH_BYTES = 1_000_000


def list_prompts(sandbox):
    lines = [line for path in sandbox.home.glob(".claude/projects/x/*.jsonl") for line in path.read_text().splitlines()]
    return [record["message"]["content"].strip() for record in map(json.loads, lines) if record["type"] == "user"]


def sample_monitor(monitor):
    """Take the minimum over 3 s, to discount a notifier or a tmux client that is still running."""
    samples = []
    for _ in range(6):
        time.sleep(0.5)
        samples.append((monitor.num_fds(), monitor.num_threads(), len(monitor.children()), monitor.memory_info().rss))
    return tuple(map(min, zip(*samples, strict=True)))


def run_cycles(cycle_count):
    """Queue `cycle_count` messages that each hit a limit, and sample the monitor after each batch of them."""
    config = {"keepAwake": True, "notifications": False, "notifyCommand": ["cat"], "maxRetries": cycle_count + 2}
    with create_fake_claude_sandbox(limit_seconds=10, pollIntervalSeconds=1, **config) as sandbox:
        sandbox.write_executable("caffeinate", "#!/bin/sh\nexec cat\n")  # The first inhibitor that is tried.
        sandbox.open_terminal().send_line("claude")
        expected_prompts, samples = ["go", Config().retry_message], []
        sandbox.wait_until(lambda: len(list_prompts(sandbox)) == 2)
        assert list_prompts(sandbox) == expected_prompts, list_prompts(sandbox)
        (monitor,), (record,) = sandbox.find_monitors(), sandbox.read_records()
        for first_index in range(0, cycle_count, BATCH_SIZE):
            texts = [f"{LIMITED_PREFIX} {first_index + index}" for index in range(BATCH_SIZE)]
            sandbox.run_cli("then", "--session", record["id"], *texts)
            expected_prompts += [each for text in texts for each in (text, Config().retry_message)]
            sandbox.wait_until(lambda: len(list_prompts(sandbox)) >= len(expected_prompts), 60 * BATCH_SIZE)  # noqa: B023
            samples.append(sample_monitor(monitor))
            assert list_prompts(sandbox) == expected_prompts
            row = "{} limits: {} descriptors, {} threads, {} children, RSS {:,} bytes"
            print(row.format(first_index + BATCH_SIZE, *samples[-1]), flush=True)
    assert samples[-1][:3] == samples[0][:3], samples
    assert samples[-1][3] - samples[0][3] < MAX_RSS_GROWTH_BYTES, samples


if __name__ == "__main__":
    isolate_network()
    run_cycles(int(sys.argv[1]) if sys.argv[1:] else 60)
