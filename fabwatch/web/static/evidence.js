// A finding's evidence. It is free-form, so a name that is not listed here still shows.

import { h } from "./dom.js";
import { duration, estimate, kindName, percent, ratio, words } from "./format.js";
import { card, facts, time } from "./parts.js";

const MAX_ITEMS = 24;
const LABELS = {
  act_at: "Start at",
  egress: "Bottleneck",
  hours_to_limit: "Reaches the limit in",
  light: "Change in light",
  penalty: "Flap score",
  rise_decades: "Rise, in decades",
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
const UNIT = /_(gbps|dbm|db|celsius)$/;
const IN_WORDS = new Set(["diagnosis", "root", "measure"]);

function label(name) {
  if (Object.hasOwn(LABELS, name)) return LABELS[name];
  if (!/^[a-z_]+$/.test(name)) return name; // A port or a node.
  return words(name.replace(UNIT, "")).replace(/\b(ber|fec)\b/i, (x) => x.toUpperCase());
}

function quantity(name, value) {
  if (name.startsWith("seconds_")) return duration(value);
  if (name.startsWith("hours_")) return duration(value * 3600);
  if (/(^|_)(load|stall|share)$/.test(name)) return percent(value);
  if (name.endsWith("_db")) return `${value > 0 ? "+" : ""}${value.toFixed(2)} dB`;
  if (UNIT.test(name)) return value.toLocaleString("en-US") + UNITS[name.match(UNIT)[1]];
  return value && Math.abs(value) < 1e-3 ? ratio(value) : value.toLocaleString("en-US");
}

function formatValue(name, value) {
  if (value === null) return null;
  if (typeof value === "number") return quantity(name, value);
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (typeof value === "string") {
    if (/^\d{4}-\d\d-\d\dT/.test(value)) return time(value);
    return IN_WORDS.has(name) ? words(value) : value;
  }
  if ("expected" in value && "low" in value) return estimate(value, (x) => quantity(name, x));
  const entries = Object.entries(value).filter(([, each]) => each !== null);
  const deep = entries.some(([, each]) => typeof each === "object");
  const items = entries
    .slice(0, MAX_ITEMS)
    .map(([key, each]) =>
      Array.isArray(value)
        ? formatValue(name, each)
        : [h("span.muted", `${label(key)} `), formatValue(key, each)],
    );
  if (entries.length > MAX_ITEMS) items.push(`and ${entries.length - MAX_ITEMS} more`);
  return items.length
    ? items.map((item, index) => (deep ? h("div", item) : [index > 0 && ", ", item]))
    : null;
}

export function evidenceCard(findings) {
  const one = ({ kind, evidence }) => [
    findings.length > 1 && h("h3", kindName(kind)),
    facts(Object.entries(evidence).map(([name, value]) => [label(name), formatValue(name, value)])),
  ];
  return card(findings.map(one));
}
