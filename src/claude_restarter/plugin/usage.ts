// The part of the mod that reports usage, and pauses a turn when Python says so. `monitor/readings.py` imports the
// files. Python is started only once a reading has reached a threshold in the config, and it makes the decision.

import type { SessionRateLimit, SessionUsage } from "claude-code";
import { installation } from "./installation.ts";

/** Claude Code 2.1.287 lets only the file that registers the hooks use `$`, so that file provides these calls. */
export type Host = {
  getUsage(): Promise<SessionUsage>;
  describeSource(): Promise<{ conversationId: string; cwd: string; environment: Record<string, string | undefined> }>;
  fileExists(path: string): Promise<boolean>;
  readFile(path: string): Promise<string>;
  writeFile(path: string, text: string): Promise<void>;
  runHook(event: "admit" | "warn", stdin: string): Promise<string>;
};
type Reading = { at: number; observedAt: number; costUsd: number; rateLimits: SessionRateLimit[] };

const MAX_UNIMPORTED_READINGS = 500;
const MAX_WARNING_KEYS = 20;
const MAX_PROMPT_TIMES = 3;
const RESERVE_KEYS: Record<string, string> = installation.reserveKeys;

const instanceId = crypto.randomUUID();
const readingsByPath = new Map<string, Reading[]>();
let observedAt = 0;
let lastSerializedUsage = "";
let lastCostUsd = 0;
let lastWrite: Promise<void> = Promise.resolve();
let promptTimes = [Date.now() / 1000];
let admittedUntil = 0;

/** Start to count the cost from its present total, which a resumed conversation brings with it. */
export async function resetCost(host: Host): Promise<void> {
  const { cost, rateLimits } = await host.getUsage();
  lastCostUsd = cost?.usd ?? 0;
  lastSerializedUsage = rateLimits.length ? JSON.stringify([lastCostUsd, rateLimits]) : "";
}

/** Note that Claude Code's figures are those of a response at the Unix time `at`. It repeats them until the next. */
export function recordResponse(at: number): void {
  observedAt = Math.max(observedAt, at);
}

export function recordPrompt(): void {
  promptTimes = [...promptTimes, Date.now() / 1000].slice(-MAX_PROMPT_TIMES);
}

/** Forget the user's prompts: whatever follows a stop or a message of ours is unattended. */
export function clearPrompts(): void {
  promptTimes = [];
}

/** Write the current figures, unless they repeat the last ones. The calls run one after another and never reject. */
export function recordUsage(host: Host): Promise<void> {
  lastWrite = lastWrite.then(() => writeReading(host)).catch(() => {});
  return lastWrite;
}

/** Return whether Python says to pause the turn before its request number `index`. */
export async function shouldPause(host: Host, index: number): Promise<boolean> {
  if (index > 0 && Date.now() / 1000 < admittedUntil) return false;
  admittedUntil = 0;
  const config = await readConfig(host);
  const isReserved = (limit: SessionRateLimit) => {
    const percent = config === undefined ? 100 : Number(config[RESERVE_KEYS[limit.kind] ?? ""]);
    return percent > 0 && limit.percentUsed >= 100 - percent;
  };
  if (!listCurrentLimits((await host.getUsage()).rateLimits).some(isReserved)) return false;
  await recordUsage(host);
  const deadline: number | null = JSON.parse(await host.runHook("admit", JSON.stringify(promptTimes)));
  admittedUntil = deadline ?? 0;
  return deadline === null;
}

async function writeReading(host: Host): Promise<void> {
  const { cost, rateLimits } = await host.getUsage();
  const totalUsd = cost?.usd ?? 0;
  const serializedUsage = JSON.stringify([totalUsd, rateLimits]);
  if (serializedUsage === lastSerializedUsage) return;
  const source = await host.describeSource();
  const path = `${installation.readingsDirectory}/${source.conversationId}.${instanceId}.json`;
  const reading = { at: Date.now() / 1000, observedAt, costUsd: Math.max(0, totalUsd - lastCostUsd), rateLimits };
  const unimported = ((await host.fileExists(path)) && readingsByPath.get(path)) || [];
  const readings = [...unimported, reading].slice(-MAX_UNIMPORTED_READINGS);
  await host.writeFile(path, JSON.stringify({ ...source, readings }));
  readingsByPath.set(path, readings);
  [lastSerializedUsage, lastCostUsd] = [serializedUsage, totalUsd];
  await requestWarning(host, JSON.stringify(source.environment), rateLimits);
}

/** Python sends each warning once. The keys that it has been asked about are shared, so that it starts once too. */
async function requestWarning(host: Host, accountKey: string, rateLimits: SessionRateLimit[]): Promise<void> {
  const config = await readConfig(host);
  const configured = config?.usageWarningPercent;
  const percent = typeof configured === "number" ? configured : installation.defaultWarningPercent;
  const keys = listCurrentLimits(rateLimits)
    .filter((limit) => config === undefined || (percent > 0 && limit.percentUsed >= percent))
    .map(
      (limit) => `${accountKey} ${limit.kind} ${limit.resetsAt} ${config === undefined ? limit.percentUsed : percent}`,
    );
  if (keys.length === 0) return;
  const path = `${installation.modDirectory}/warnings.txt`;
  const previousKeys = (await host.readFile(path).catch(() => "")).split("\n");
  if (keys.every((key) => previousKeys.includes(key))) return;
  await host.writeFile(path, [...previousKeys, ...keys].slice(-MAX_WARNING_KEYS).join("\n"));
  await host.runHook("warn", "");
}

/** Return the config, or undefined if only Python can read it, as in UTF-16. Python is then asked more often. */
async function readConfig(host: Host): Promise<Record<string, unknown> | undefined> {
  try {
    for (const path of installation.configPaths) {
      if (await host.fileExists(path)) return { ...JSON.parse((await host.readFile(path)).trim() || "{}") };
    }
    return {};
  } catch {
    return undefined;
  }
}

function listCurrentLimits(rateLimits: SessionRateLimit[]): SessionRateLimit[] {
  return rateLimits.filter((limit) => Date.parse(limit.resetsAt ?? "") > Date.now());
}
