// The mod: it forwards Claude Code's events to claude-restarter, and carries out the monitor's commands.
// Every decision is made in Python; `monitor/mod.py` is the other end of each file and pipe used here.
// Claude Code 2.1.287 refuses a module that names a newer event or `$` call, so newer events are matched by a glob.

import type { EngineInterface as Engine, Register } from "claude-code";
import { installation } from "./installation.ts";
import { clearPrompts, type Host, recordPrompt, recordResponse, recordUsage, resetCost, shouldPause } from "./usage.ts";

type SubmitCommand = {
  type: "submit";
  id: string;
  text: string;
  commandName: string | null; // Set if `text` is a slash command.
  conversationId: string;
  isResume: boolean;
  expiresAt: number; // Unix time in seconds, like every time that is exchanged with Python.
};
type Command = SubmitCommand | { type: "status"; text: string } | { type: "list" };
type Report = Partial<
  Record<"rewoundAt" | "pausedAt" | "droppedAt" | "menuOpenedAt" | "acceptedAt", number> &
    Record<"acceptedId" | "declinedId" | "successorId", string>
>;

const THEN_COMMAND = {
  name: "then",
  description: "Queue a message for after the current work, or show the queue",
  argumentHint: "[--at TIME] [--first] [message]",
  immediate: true,
} as const;
const THEN_RECORD = "<command-name>/then</command-name>"; // How a transcript's record of that command starts.
const BUNDLED_PLUGIN_PREFIX = "cc-plugin-"; // Claude Code ships /diff and others as plugins.
const USER_ORIGINS = ["composer", "bridge", "sdk", "slack-ping"];
const MIN_LISTENER_LIFETIME_MS = 10_000; // A listener that exits sooner is not restarted until the next turn ends.

let isMetered = false; // Usage is reported, as it is for `claude -p` too.
let isActive = false;
let hasFileWatch = false;
let isListening = false;
let isTurnRunning = false;
let isDialogOpen = false;
let pendingCallCount = 0; // Slash commands, most of which last as long as their dialog, and our own submissions.
let stopMessageText: string | undefined; // The banner of the last stop, which a /rewind can remove.
let lastReportWrite: Promise<unknown> = Promise.resolve();

/** Start `task` without waiting for it. Its failure must never reach Claude Code. */
function runInBackground(task: Promise<unknown>): void {
  task.catch(() => {});
}

/** Return whether Claude Code was started through one of `entrypoints`, and claude-restarter is installed. */
async function shouldActivate($: Engine, entrypoints = installation.entrypoints): Promise<boolean> {
  if (!entrypoints.includes((await $.env.get("CLAUDE_CODE_ENTRYPOINT")) ?? "")) return false;
  if ((await $.env.get("CLAUDE_RESTARTER")) === "off") return false;
  const paths = [installation.python[0], installation.packageDirectory, installation.uninstalledMarker];
  const [hasPython, hasPackage, isUninstalled] = await Promise.all(paths.map((path) => $.fs.exists(path ?? "")));
  return Boolean(hasPython && hasPackage && !isUninstalled);
}

function createHost($: Engine): Host {
  return {
    getUsage: () => $.session.usage(),
    describeSource: async () => ({
      conversationId: await $.session.id(),
      cwd: await $.session.root(),
      environment: {
        CLAUDE_CONFIG_DIR: await $.env.get("CLAUDE_CONFIG_DIR"),
        CLAUDE_CODE_USE_BEDROCK: await $.env.get("CLAUDE_CODE_USE_BEDROCK"),
        CLAUDE_CODE_USE_VERTEX: await $.env.get("CLAUDE_CODE_USE_VERTEX"),
        CLAUDE_CODE_USE_FOUNDRY: await $.env.get("CLAUDE_CODE_USE_FOUNDRY"),
        // The rest of the URL can hold a credential.
        ANTHROPIC_BASE_URL: await $.env.get("ANTHROPIC_BASE_URL").then((url) => url && new URL(url).origin),
      },
    }),
    fileExists: (path) => $.fs.exists(path),
    readFile: (path) => $.fs.read(path),
    writeFile: (path, text) => $.fs.write(path, text),
    runHook: async (event, stdin) => {
      const argv = [...installation.python, "-m", "claude_restarter.launch.usage_hook", event];
      return (await $.process.run(argv, { stdin })).stdout;
    },
  };
}

async function getPendingMarker($: Engine): Promise<string> {
  return `${installation.modDirectory}/${await $.session.id()}.pending`;
}

/** Merge `changes` into the report of `conversationId`, by default the current one. The writes run one at a time. */
function updateReport($: Engine, changes: Report, conversationId?: string): Promise<void> {
  const write = lastReportWrite.then(() => writeReport($, changes, conversationId));
  lastReportWrite = write.catch(() => {});
  return write;
}

async function writeReport($: Engine, changes: Report, conversationId?: string): Promise<void> {
  const path = `${installation.modDirectory}/${conversationId ?? (await $.session.id())}.json`;
  const previous = await $.fs
    .read(path)
    .then(JSON.parse)
    .catch(() => ({}));
  await $.fs.write(path, JSON.stringify({ ...previous, ...changes }));
}

async function readLastAssistantText($: Engine): Promise<string | undefined> {
  return (await $.session.messages()).findLast((message) => message.role === "assistant")?.text;
}

async function trackPendingCall<Result>(call: Promise<Result>): Promise<Result> {
  pendingCallCount++;
  return call.finally(() => pendingCallCount--);
}

/** Have Python monitor a conversation that was left with a wait or a queue. */
async function restorePendingWork($: Engine): Promise<void> {
  if (!(await $.fs.exists(await getPendingMarker($)))) return;
  runInBackground(listenForCommands($));
  stopMessageText ??= await readLastAssistantText($);
  await $.process.run([...installation.python, "-m", "claude_restarter.launch.hook", "open"]);
}

/** Carry out each line of the listener's output. The read blocks, and costs nothing while no command arrives. */
async function listenForCommands($: Engine): Promise<void> {
  if (isListening) return;
  isListening = true;
  const startedAt = Date.now();
  try {
    let buffer = "";
    for await (const { stream, text } of $.process.spawn({ argv: installation.listener })) {
      const lines = (buffer + (stream === "stdout" ? text : "")).split("\n");
      buffer = lines.pop() ?? "";
      for (const line of lines.filter(Boolean)) runInBackground(executeCommand($, line));
    }
  } finally {
    isListening = false;
  }
  if (Date.now() - startedAt < MIN_LISTENER_LIFETIME_MS) return;
  runInBackground(listenForCommands($));
  await restorePendingWork($); // What killed the listener may have killed the monitor too.
}

async function executeCommand($: Engine, line: string): Promise<void> {
  const command: Command = JSON.parse(line);
  if (command.type === "status") $.ui.status(command.text || undefined);
  else if (command.type === "list") await writeCommandList($);
  else if (command.type === "submit") await submitMessage($, command);
}

async function writeCommandList($: Engine): Promise<void> {
  const sources = (await $.command.list()).map(({ name, source, plugin }) => [
    name,
    plugin?.startsWith(BUNDLED_PLUGIN_PREFIX) ? "builtin" : source,
  ]);
  const path = `${installation.modDirectory}/${await $.session.id()}.commands`;
  await $.fs.write(path, JSON.stringify(Object.fromEntries(sources)));
}

/** Between two turns of a `run`, there is no process to ask. */
async function listCommandsForRun($: Engine): Promise<void> {
  if (await $.fs.exists(await getPendingMarker($))) await writeCommandList($);
}

/** Submit the message now or never: Claude Code would hold it behind a dialog or a turn, past any `cancel`. */
async function submitMessage($: Engine, command: SubmitCommand): Promise<void> {
  const report = (changes: Report) => updateReport($, changes, command.conversationId);
  // A queued message is kept unless this is on record. A resume has to work on a full disk too.
  await report({ acceptedId: command.id, acceptedAt: Date.now() / 1000 }).catch(
    (error) => command.isResume || Promise.reject(error),
  );
  if (command.conversationId !== (await $.session.id())) return report({ declinedId: command.id });
  if (command.isResume && stopMessageText !== undefined && stopMessageText !== (await readLastAssistantText($))) {
    return report({ declinedId: command.id, rewoundAt: Date.now() / 1000 });
  }
  if (isTurnRunning || isDialogOpen || pendingCallCount > 0 || Date.now() / 1000 > command.expiresAt) {
    return report({ declinedId: command.id });
  }
  clearPrompts();
  if (command.commandName) {
    const args = command.text.slice(command.commandName.length + 1).trim();
    const run = trackPendingCall($.command.run({ command: command.commandName, args }));
    return void (await run.catch(() => report({ droppedAt: Date.now() / 1000 })));
  }
  const result = await trackPendingCall($.prompt.submit({ text: command.text, asUser: true })).catch(() => undefined);
  if (result === undefined) await report({ declinedId: command.id });
  else if (result.drop !== undefined) await report({ droppedAt: Date.now() / 1000 });
}

/** End the turn between two requests, when no tool runs. Without the report, nothing would resume it. */
async function pauseIfRequired($: Engine, turnId: string, index: number): Promise<void> {
  if (!(await shouldPause(createHost($), index))) return;
  await updateReport($, { pausedAt: Date.now() / 1000 });
  clearPrompts();
  await $.turn.abort({ turnId });
}

async function reportRewind($: Engine): Promise<void> {
  if (stopMessageText === undefined || stopMessageText !== (await readLastAssistantText($))) {
    await updateReport($, { rewoundAt: Date.now() / 1000 });
  }
}

/** Return whether the user or another plugin has a `/then`, which takes precedence over ours. */
async function hasOtherThenCommand($: Engine): Promise<boolean> {
  const commands = await $.command.list();
  return commands.some(({ name, description }) => name === "then" && description !== THEN_COMMAND.description);
}

/** Run `/then` in Python, and show its output to the user alone. If it fails, return the text to the input box. */
async function runThenCommand($: Engine, text: string): Promise<void> {
  const argv = [...installation.python, "-m", "claude_restarter", "slash-then"];
  const result = await $.process.run(argv, { stdin: text }).catch(() => undefined);
  const output = result?.stdout.trim() || "/then failed; `claude-restarter doctor` checks the installation";
  for (const line of output.split(/\r?\n/)) $.ui.log(line);
  if (result?.exitCode === 0 || !text) return;
  const { isFilled } = await $.prompt.fill({ text: `/then ${text}`, mode: "append" });
  if (!isFilled) $.ui.log(`not queued: ${text.replaceAll("\n", " ")}`);
}

async function activate($: Engine): Promise<void> {
  isActive = await shouldActivate($);
  isMetered = isActive || (await shouldActivate($, [installation.printEntrypoint]));
  if (isMetered) await resetCost(createHost($));
  if (!isActive) return;
  // On Windows the listener is Python, so it starts only on demand. That needs the watch of `classic.SessionStart`.
  runInBackground(hasFileWatch ? updateReport($, {}) : listenForCommands($));
  runInBackground(restorePendingWork($));
  if (!(await hasOtherThenCommand($))) await $.command.register(THEN_COMMAND);
}

export const register: Register = (on) => {
  on("session.start", async ($, e, next) => {
    await activate($).catch(() => {});
    return next(e);
  });

  on("classic.SessionStart", async ($, e, next) => {
    const result = await next(e);
    if (e.source !== "compact") stopMessageText = undefined;
    if (e.source !== "compact" && isMetered) await resetCost(createHost($)).catch(() => {});
    if (isActive) runInBackground(restorePendingWork($)); // After /resume.
    if (!installation.isWindows || !(await shouldActivate($).catch(() => false))) return result;
    if (isActive) runInBackground(updateReport($, {}));
    hasFileWatch = true;
    return { ...result, watchPaths: [...(result.watchPaths ?? []), await getPendingMarker($)] };
  });

  on("classic.FileChanged", ($, e, next) => {
    if (hasFileWatch && e.file_path.endsWith(".pending")) runInBackground(listenForCommands($));
    return next(e);
  });

  on("turn.start", (_$, e, next) => {
    if (!("agentId" in e && e.agentId)) [isTurnRunning, stopMessageText] = [true, undefined];
    return next(e);
  });

  on("prompt.submit", (_$, e, next) => {
    if (USER_ORIGINS.includes(e.origin.kind)) recordPrompt();
    return next(e);
  });

  // Only the main loop is paused: a subagent that is stopped is reported to its parent as completed.
  on("turn.step", async function* ($, e, next) {
    if (isMetered && !e.agentId) await pauseIfRequired($, e.turnId, e.index).catch(() => {});
    const requestedAt = Date.now() / 1000;
    const result = yield* next(e);
    if (result.usage) recordResponse(requestedAt);
    return result;
  });

  on("turn.complete", async ($, e, next) => {
    if (e.agentId) return next(e);
    isTurnRunning = false;
    if (e.reason === "error") clearPrompts();
    if (isMetered) await recordUsage(createHost($)); // `claude -p` exits next.
    if (isMetered && !isActive) await listCommandsForRun($).catch(() => {});
    if (isActive && (e.reason === "error" || !installation.isWindows)) runInBackground(listenForCommands($));
    if (isActive && e.reason === "error") stopMessageText = await readLastAssistantText($).catch(() => undefined);
    return next(e);
  });

  on("session.*", async ($, e, next) => {
    if (next.is("session.measure", e) && e.changed.includes("rateLimits")) recordResponse(Date.now() / 1000);
    if (next.is("session.measure", e) && isMetered) runInBackground(recordUsage(createHost($)));
    if (next.is("session.state", e)) isDialogOpen = e.status === "waiting";
    const result = await next(e);
    const isSkipped = typeof result === "object" && result !== null && "skip" in result && result.skip !== undefined;
    if (next.is("session.compact", e) && !isSkipped) stopMessageText = undefined;
    if (next.is("session.load", e) && e.id && e.messages && isActive && !isSkipped) runInBackground(reportRewind($));
    return result;
  });

  // While an agent runs in the background, nothing else shows that a dialog is open.
  on("command.run", async ($, e, next) => {
    const isLimitMenu = isActive && e.command === "rate-limit-options";
    if (isLimitMenu) runInBackground(updateReport($, { menuOpenedAt: Date.now() / 1000 }));
    return trackPendingCall(next(e)).finally(
      () => isLimitMenu && runInBackground(updateReport($, { menuOpenedAt: 0 })),
    );
  });

  // The text output of `claude -p /clear` does not name the new conversation.
  on("command.run", { command: "clear" }, async ($, e, next) => {
    if (isActive || !isMetered) return next(e);
    const [previousId, result] = [await $.session.id(), await next(e)];
    await updateReport($, { successorId: await $.session.id() }, previousId).catch(() => {});
    return result;
  });

  on("command.run", { command: "then" }, async ($, e, next) => {
    if (!isActive || (await hasOtherThenCommand($))) return next(e);
    await runThenCommand($, e.args).catch(() => {});
    return {}; // With a `text`, the command and its arguments would reach the model.
  });

  // A panel records every command for the model, whatever its hook returns. Remove the arguments.
  on("session.append", { door: "command" }, async ($, e, next) => {
    const isThen = JSON.stringify(e.message.content).includes(`"${THEN_RECORD}`);
    if (!isActive || !isThen || (await hasOtherThenCommand($))) return next(e);
    return next({ ...e, message: { ...e.message, content: [{ type: "text", text: THEN_RECORD }] } });
  });
};
