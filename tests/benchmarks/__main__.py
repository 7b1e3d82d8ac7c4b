"""Run with `python3 dev.py benchmark`. The exit code is 1 if a ratio exceeds its target."""

import argparse
import sys
import tempfile

from benchmarks import (
    commands,
    history,
    large_inputs,
    launch,
    mod,
    morning,
    npm_comparison,
    operations,
    overhead,
    resource_usage,
    usage,
    week,
)
from support.offline import isolate_network

NPM_COMPARISONS = ["launch", "waiting", "working"]
STANDALONE_BENCHMARKS = {
    "commands": commands.run_benchmarks,
    "overhead": overhead.run_benchmarks,
    "history": history.run_benchmarks,
    "hook": operations.benchmark_hook,
    "then": operations.benchmark_then,
    "slash-then": operations.benchmark_slash_then,
    "start": operations.benchmark_start,
    "adoption": operations.benchmark_adoption,
    "resume": operations.benchmark_resume_all,
    "readings": usage.run_benchmarks,
    "morning": morning.run_benchmarks,
    "large": large_inputs.run_benchmarks,
    "week": week.run_benchmarks,
}
UNGROUPED_BENCHMARKS = ["usage", "mod"]
GROUPS = {
    "npm": NPM_COMPARISONS,
    "scale": list(STANDALONE_BENCHMARKS),
    "parts": ["hook", "then", "start", "adoption", "resume"],
}

parser = argparse.ArgumentParser(prog="dev.py benchmark")
parser.add_argument(
    "--only",
    nargs="+",
    action="extend",
    choices=[*NPM_COMPARISONS, *STANDALONE_BENCHMARKS, *UNGROUPED_BENCHMARKS, *GROUPS],
    help="benchmarks to run",
)
parser.add_argument("--rounds", type=int, default=9, help="samples for each median; a quarter of it for slow cases")
parser.add_argument("--minutes", type=float, default=2, help="how long to measure waiting, working and mod")
options = parser.parse_args()
selected_names = {
    member for name in options.only or [*GROUPS, *UNGROUPED_BENCHMARKS] for member in GROUPS.get(name, [name])
}

with tempfile.TemporaryDirectory() as directory:
    if selected_names.intersection(NPM_COMPARISONS):
        npm_cli = npm_comparison.install_npm_package(directory, npm_comparison.NPM_PACKAGE)
    if "usage" in selected_names:
        ccusage_cli = npm_comparison.install_npm_package(directory, usage.CCUSAGE_PACKAGE)
    isolate_network()
    row_groups = [launch.measure_rows(npm_cli, options.rounds)] if "launch" in selected_names else []
    if states := [state for state in resource_usage.STATE_SETUPS if state in selected_names]:
        row_groups.append(resource_usage.measure_rows(npm_cli, states, options.minutes))
    if "usage" in selected_names:
        row_groups.append(usage.measure_rows(ccusage_cli, options.rounds))
    meets_targets = not row_groups or npm_comparison.print_comparison(row_groups)
if "mod" in selected_names:
    mod.run_benchmarks(options.rounds, options.minutes)
for name, run_benchmark in STANDALONE_BENCHMARKS.items():
    if name in selected_names:
        run_benchmark(options.rounds)
sys.exit(not meets_targets)
