"""The values that the sample files in this directory must decode to."""

from copy import replace

from store.fixtures import PENDING_RESUME

from claude_restarter.claude.budget import ConsumedBudget
from claude_restarter.claude.runtime import ObservedMode
from claude_restarter.claude.stops import StopCause
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import QueuedMessage, Status
from claude_restarter.store.records import (
    HeadlessTarget,
    HistoryEntry,
    InstanceInfo,
    PluginTarget,
    RestartOptions,
    SessionRecord,
)
from claude_restarter.tmux import PaneTarget

CONVERSATION_ID = "416f4fa3-e097-418b-8775-d10c06fc0a11"
PANE_TARGET = PaneTarget("/usr/bin/tmux", "/nowhere/claude-restarter-0a1b2c3d4e5f/tmux", 4240, "%0", "/dev/pts/3", True)
PLUGIN_TARGET = PluginTarget("416f4fa3", 4241)
HEADLESS_TARGET = HeadlessTarget(
    "/home/user/night.json", {"marginSeconds": 30.0}, "/home/user/billing/PROGRESS.md", 1798788000000000000
)
RECORD_1 = SessionRecord(
    id="3f2a",
    cwd="/home/user/billing",
    pid=4242,
    started_at=1798788770.5,
    target=PANE_TARGET,
    restart=RestartOptions("/home/user/.local/bin/claude", ("--model", "haiku"), ("--settings",)),
    conversation_id=CONVERSATION_ID,
    status=Status(SessionState.WAITING, None, 1798793400.0),
    pending_resume=PENDING_RESUME,
    limit_count=2,
)
RECORD_2 = replace(
    RECORD_1,
    restart=replace(
        RECORD_1.restart,
        variables={"CLAUDE_CODE_RESTRICTED": "1", "CLAUDE_CODE_SHELL_PREFIX": None},
        mode=ObservedMode("plan", 1798788700.0),
        budget=ConsumedBudget(1798788600.0, is_counted=True, turns=3, usd=0.25, totals={"num_turns": 3}),
    ),
    config_dir="/home/user/.claude-work",
    name="billing",
    instance=InstanceInfo(4243, is_visible=True, used_at=1798788800.5, accepts_messages=True),
    status=Status(SessionState.WAITING, Reason.AUTO_CONTINUE_FIRST, 1798793460.0),
    history=(
        HistoryEntry(Event.FINISHED, 1798788790.0),
        HistoryEntry(Event.WAITING, 1798788801.0, StopCause.FIVE_HOUR_LIMIT),
    ),
)
RECORD_3 = replace(
    RECORD_2,
    restart=replace(
        RECORD_2.restart, turn_flags=("--disallowedTools=Bash", "--allowedTools=Write", "--model", "haiku")
    ),
)
RECORD_4 = replace(
    RECORD_3,
    instance=replace(RECORD_3.instance, identity="1@128968"),
    pending_resume=replace(PENDING_RESUME, stop=replace(PENDING_RESUME.stop, cause=StopCause.MONTHLY_LIMIT)),
    denied_tools=("Write", "Bash"),
)
QUEUE = (
    QueuedMessage("0a1b2c3d", "run the tests", 1798788800.5, None, claimed_at=1798793500.25),
    QueuedMessage("4e5f6a7b", "open a PR\nin café", 1798788800.5, 1798800000.0),
)
