// fabwatch's own health: its sources, the subnet managers and its receivers.

import { get } from "../api.js";
import { h } from "../dom.js";
import { age, duration, kindName, number, plural, sentence, words } from "../format.js";
import { badge, card, empty, facts, heading, notice, section, table } from "../parts.js";

export const title = () => "Sources";

export async function load() {
  const [{ sources }, { subnets }, daemon, coverage] = await Promise.all(
    ["sources", "subnets", "health", "coverage"].map((name) => get(name)),
  );
  return { sources, subnets, daemon, coverage };
}

const brief = (length) =>
  length === null ? null : length < 1 ? `${number(length * 1000)} ms` : `${number(length)} s`;
const named = ({ name, error, note, failing, targets }) => [
  h("b", name),
  failing > 0 && h("div", `${number(failing)} of ${plural(targets, "target")} failing`),
  error ? h("div", error) : note && h("div.muted", note), // A note is of the last sweep that worked.
];

function badReadings({ bad_readings: counts }) {
  const some = Object.entries(counts).filter(([, count]) => count);
  const reasons = some.map(([reason, count]) => `${reason} ${number(count)}`).join(", ");
  return [number(some.reduce((sum, [, count]) => sum + count, 0)), h("div.muted.small", reasons)];
}

const TONES = { up: "ok", "partly failing": "warning", failing: "critical", starting: "unread" };

const SOURCES = [
  ["State", ({ state }) => badge(TONES[state], words(state)), "tight"],
  ["Source", named, "main"],
  ["Last read", ({ last_success: at }) => (at ? `${age(at)} ago` : "Never"), "number"],
  ["A sweep takes", (each) => brief(each.duration_seconds), "wide.number"],
  ["Bad readings", badReadings, "number"],
];

const GAPS = [
  ["Seen", ({ partly }) => badge("unread", partly ? "In part" : "Not seen"), "tight"],
  ["Fault", (gap) => [h("b", kindName(gap.kind)), h("div.muted", sentence(gap.reason))], "main"],
  ["On links", ({ links }) => number(links), "number"],
];

const MANAGED = {
  true: ["ok", "Managed"],
  false: ["critical", "Faulty"],
  null: ["unread", "Cannot tell"],
};

const SUBNETS = [
  ["State", ({ ok }) => badge(...MANAGED[ok]), "tight"],
  ["Managers", ({ summary }) => summary, "main"],
  ["Source", ({ source }) => source, "wide"],
];

function receiverState({ error, sent }) {
  if (error) return badge("critical", "Failing");
  return sent ? badge("ok", "Working") : badge("unread", "Nothing sent yet");
}

const RECEIVERS = [
  ["State", receiverState, "tight"],
  ["Receiver", named, "main"],
  ["Sent", (each) => number(each.sent), "wide.number"],
  ["Waiting", (each) => number(each.queued), "number"],
  ["Failed tries", (each) => number(each.failures), "wide.number"],
  ["Dropped", (each) => number(each.dropped), "wide.number"],
];

const NO_SOURCES = ["No source has started", "Run fabwatch doctor to try each one."];
const NO_RECEIVERS = [
  "Alerts go nowhere",
  "Add a [[notify]] to the config to send them to chat, a pager or Alertmanager.",
];

export function render({ sources, subnets, daemon, coverage }) {
  const own = [
    ["Version", daemon.version],
    ["Fabric", daemon.fabric],
    ["Interval", duration(daemon.interval)],
    ["The last step took", brief(daemon.step_seconds)],
    ["History on disk", `${number(daemon.history_bytes / 2 ** 20)} MiB`],
  ];
  const tableSection = (name, columns, rows, none) =>
    section(name, rows.length ? table(columns, rows, (each) => each.name) : empty(...none));
  return [
    heading("Sources and receivers", { below: "What fabwatch reads, and where its alerts go." }),
    daemon.step_seconds > daemon.interval &&
      notice("warning", "A step takes longer than the interval, so samples are being skipped."),
    tableSection("Sources", SOURCES, sources, NO_SOURCES),
    coverage.cannot_show.length > 0 &&
      section("What these sources cannot show", table(GAPS, coverage.cannot_show)),
    subnets.length > 0 && section("Subnet managers", table(SUBNETS, subnets)),
    tableSection("Receivers", RECEIVERS, daemon.receivers, NO_RECEIVERS),
    section("The daemon", card(facts(own))),
  ];
}
