// An incident's record: its evidence, its timeline, and the notes that people have left on it.

import { actionTitle } from "./actions.js";
import { h } from "./dom.js";
import { duration, estimate, kindName, percent, plural, ratio, seconds, words } from "./format.js";
import { card, facts, folded, incidentLink, muted, notice, section, time } from "./parts.js";

const MAX_LATEST = 30;
const MAX_ITEMS = 24;
const MAX_NAMES = 5;

// The text of these entries is a person's comment. In the others, fabwatch wrote it.
const BY_PEOPLE = new Set(["acknowledged", "repaired", "silence_added", "silence_ended"]);

// The text of these entries describes the fault that has ended.
const ENDINGS = new Set(["cleared", "resolved", "repair_held", "repair_failed"]);

// Any other type is shown by its name.
const TITLES = {
  began: () => "Began, by estimate",
  opened: () => "Raised",
  escalated: ({ before, after }) => `Escalated from ${before.severity} to ${after.severity}`,
  kind_changed: ({ before, after }) => `${kindName(before.kind)} became ${kindName(after.kind)}`,
  cleared: () => "The fault stopped",
  recurred: () => "The fault came back",
  unverified: ({ after }) =>
    after?.repair ? "The repair could not be tested" : "Cannot tell whether it has recovered",
  merged: ({ after: { merged_into: whole, absorbed } }) => [
    whole ? "Merged into " : "Took in ",
    incidentLink(whole ?? absorbed),
  ],
  log_line: ({ after: { origin, node, lines } }) => [
    origin === "job" ? "A job's own output" : `The ${origin}'s log`,
    node && `, about ${node}`,
    lines && `, ${plural(lines, "time")}`,
  ],
  action: ({ after }) => actionTitle(after),
  breaker_tripped: () => "The breaker tripped",
  breaker_reset: () => "The breaker was reset",
  repaired: () => "Marked repaired",
  repair_held: () => "The repair held",
  repair_failed: () => "The repair failed",
  silence_added: ({ after }) => ["Silenced until ", time(after.ends)],
};

// Evidence is free-form, so a name that is not listed here still shows.
const LABELS = {
  act_at: "Start at",
  egress: "Bottleneck",
  hours_to_limit: "Reaches the limit in",
  light: "Change in light",
  penalty: "Flap score",
  rise_decades: "Rise over the baseline",
  latest_rise_decades: "Rise in the last sample",
  fleet_rise_decades: "Rise on most links",
  ratio: "BER",
  lower_bound: "BER is at least",
  root: "Type of root",
  root_load: "Load at the root",
  rx_change_db: "received",
  seconds_down: "Down for",
  seconds_seen_down: "Seen down for",
  seconds_silent: "Silent for",
  tx_change_db: "sent",
  victims: "Ports stalled",
};
const UNITS = { gbps: " Gb/s", dbm: " dBm", db: " dB", celsius: " °C" };
const FACTOR = { maximumSignificantDigits: 2 };
const UNIT = /_(gbps|dbm|db|celsius)$/;
const IN_WORDS = new Set(["diagnosis", "root", "measure", "counter", "fault", "problem"]);

const title = (entry) => [
  TITLES[entry.type]?.(entry) ?? words(entry.type),
  entry.by && ` by ${entry.by}`,
];

/** People's comments, the latest first. They stand above the advice, which they may overrule. */
export function notesSection({ id, timeline, acknowledged, repair }) {
  const notes = (timeline ?? []).filter((each) => BY_PEOPLE.has(each.type) && each.text);
  // While the disk is full, the log lacks the latest comments.
  for (const [type, remark] of Object.entries({ acknowledged, repaired: repair })) {
    if (remark?.comment && !notes.some((each) => each.text === remark.comment))
      notes.push({ type, time: remark.at, by: remark.by, text: remark.comment, incident: id });
  }
  const item = (each) =>
    h(
      "li",
      h("b", each.text),
      h(
        "div.muted.small",
        [time(each.time), " · ", title(each)],
        each.incident !== id && [" on ", incidentLink(each.incident)],
      ),
    );
  return notes.length > 0 && section("Notes", h("ul.card.list", notes.reverse().map(item)));
}

export function timelineSection({ began_at: began, timeline }) {
  const entries = [{ time: began, type: "began" }, ...(timeline ?? [])];
  entries.sort((a, b) => seconds(a.time) - seconds(b.time));
  const list = (some) => h("ol.card.list", some.map(row));
  const earlier = entries.slice(0, -MAX_LATEST);
  const summary = h("summary", plural(earlier.length, "earlier entry", "earlier entries"));
  return section("Timeline", [
    !timeline && notice("warning", "The event log cannot be read, so earlier notes may be missing."),
    earlier.length > 0 && h("details", summary, list(earlier)),
    list(entries.slice(-MAX_LATEST)),
  ]);
}

function row(entry) {
  const { covers, left_open: open, reason, skipped } = entry.after ?? {};
  const names = (all) => folded(all, MAX_NAMES, (some) => `${some.join(", ")}.`, "link");
  const prefix = ENDINGS.has(entry.type) ? "It was: " : "";
  const said = entry.type === "log_line" ? new Text(entry.text) : prefix + entry.text;
  const details = [
    entry.text && (BY_PEOPLE.has(entry.type) ? `“${entry.text}”` : said),
    covers?.length > 0 && ["The repair covers ", names(covers)],
    open?.length > 0 && ["Still faulty: ", names(open)],
    reason && `It was not seen to recover: ${reason}.`,
    skipped && `Not listed: ${plural(skipped, "earlier change")}.`,
  ];
  return h(
    "li",
    h("div", muted(time(entry.time), " "), title(entry)),
    details.map((text) => text && h("div.muted", text)),
  );
}

function label(name) {
  if (Object.hasOwn(LABELS, name)) return LABELS[name];
  if (!/^[a-z_]+$/.test(name)) return name; // A port or a node.
  return words(name.replace(UNIT, "")).replace(/\b(ber|fec)\b/i, (x) => x.toUpperCase());
}

function quantity(name, value) {
  if (name.startsWith("seconds_")) return duration(value);
  if (name.endsWith("_decades")) return `${(10 ** value).toLocaleString("en-US", FACTOR)} times`;
  if (name.startsWith("hours_")) return duration(value * 3600);
  if (/(^|_)(load|stall|share)$/.test(name)) return percent(value);
  if (name.endsWith("_db")) return `${value > 0 ? "+" : ""}${value.toFixed(2)} dB`;
  if (UNIT.test(name)) return value.toLocaleString("en-US") + UNITS[name.match(UNIT)[1]];
  return value && Math.abs(value) < 1e-3 ? ratio(value) : value.toLocaleString("en-US");
}

function formatValue(name, value) {
  if (value === null) return null;
  if (name === "log") return value.map((line) => h("div.small", new Text(line.text)));
  if (typeof value === "number") return quantity(name, value);
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (typeof value === "string") {
    if (/^\d{4}-\d\d-\d\dT[\d:.]+Z$/.test(value)) return time(value);
    return IN_WORDS.has(name) ? words(value) : value;
  }
  if ("expected" in value && "low" in value) return estimate(value, (x) => quantity(name, x));
  const entries = Object.entries(value).filter(([, each]) => each !== null);
  const deep = entries.some(([, each]) => typeof each === "object");
  const item = ([key, each]) =>
    Array.isArray(value)
      ? formatValue(name, each)
      : [h("span.muted", `${label(key)} `), formatValue(key, each)];
  const list = (some) =>
    some.map(item).map((each, index) => (deep ? h("div", each) : [index > 0 && ", ", each]));
  return entries.length ? folded(entries, MAX_ITEMS, list, "value") : null;
}

export function evidenceCard(findings) {
  const one = ({ kind, evidence }) => [
    findings.length > 1 && h("h3", kindName(kind)),
    facts(Object.entries(evidence).map(([name, value]) => [label(name), formatValue(name, value)])),
  ];
  return card(findings.map(one));
}
