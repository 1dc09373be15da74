// Numbers, times and names as people read them. Unknown is a dash, never zero.

export const UNKNOWN = "–";

// The daemon's table of incident kinds: { label, charts, blind_spot } for each. Its status fills it.
export const kinds = {};
// Likewise its table of counters: { title, unit, scale } for each.
export const counters = {};

const known =
  (format) =>
  (value, ...more) =>
    (value ?? null) === null ? UNKNOWN : format(value, ...more);

// `now` is the daemon's, which differs in the demo. While `outdated`, nothing looks healthy.
export const clock = { now: Date.now() / 1000, outdated: false };

export const seconds = (iso) => Date.parse(iso) / 1000;
export const kindName = (kind) => words(kinds[kind]?.label ?? kind);
export const isBlindSpot = (kind) => Boolean(kinds[kind]?.blind_spot);
export const words = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
export const portName = (port) => `${port.node}:${port.port}`;
export const sentence = (text) =>
  words(text.charAt(0)) + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

export const number = known((value) => {
  if (value > 0 && value < 0.05) return "<0.1";
  return value.toLocaleString("en-US", { maximumFractionDigits: Math.abs(value) >= 10 ? 0 : 1 });
});
export const percent = known((share) => `${number(share * 100)}%`);
export const ratio = known((value, digits = 1) => (value ? value.toExponential(digits) : "0"));
export const fixed = known(
  (value, unit) => `${(Math.round(value * 10) / 10 || 0).toFixed(1)} ${unit}`,
);
export const speed = known((gbps) => `${number(gbps)} Gb/s`);
export const plural = (count, one, many = `${one}s`) =>
  `${number(count)} ${count === 1 ? one : many}`;

export const few = (names, limit = 5) =>
  names.slice(0, limit).join(", ") + (names.length > limit ? ` and ${names.length - limit} more` : "");

export function span(range, format = number) {
  const [low, high] = [format(range.low), format(range.high)];
  return low === high ? low : `${low} to ${high}`;
}

/** Returns the ends of a range, but for one that only repeats its expected value. */
function otherEnds(range, format) {
  const ends = [range.low, range.high].map((end) => format(end));
  return ends.filter((end) => end !== format(range.expected));
}

export function estimate(range, format = number) {
  const [expected, ends] = [format(range.expected), otherEnds(range, format)];
  if (ends.length === 1) return `${expected} (perhaps ${ends[0]})`;
  return ends.length ? `${expected} (${ends.join(" to ")})` : expected;
}

/** Joins the notes under a figure, with its range first. */
export function rangeNote(range, format = number, ...notes) {
  const ends = otherEnds(range, format);
  const first = ends.length && (ends.length > 1 ? "Range " : "Perhaps ") + ends.join(" to ");
  return [first, ...notes].filter(Boolean).join(" · ");
}

export const duration = known((length) => {
  if (length < 120) return `${Math.max(Math.round(length), 0)} s`;
  if (length < 7200) return `${Math.round(length / 60)} min`;
  if (length < 172800) return `${Math.round(length / 3600)} h`;
  return `${Math.round(length / 86400)} days`;
});

export const age = (iso) => duration(clock.now - seconds(iso));

export function moment(time, withSeconds = false) {
  const [date, today] = [new Date(time * 1000), new Date(clock.now * 1000)];
  const parts = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  if (withSeconds) parts.second = "2-digit";
  if (date.toDateString() !== today.toDateString())
    Object.assign(parts, { day: "numeric", month: "short" });
  if (date.getFullYear() !== today.getFullYear()) parts.year = "numeric";
  return date.toLocaleString("en-GB", parts);
}

/** Rewrites the UTC times in a sentence as local ones. */
export const localTimes = (text) =>
  text.replace(/(?<!\S)\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z/g, (iso) =>
    Number.isNaN(seconds(iso)) ? iso : moment(seconds(iso), true),
  );

/** Returns an incident's summary without the link's name, for use under that name. */
export function symptom({ summary, title }) {
  const remainder = summary.startsWith(`${title} `) ? summary.slice(title.length + 1) : null;
  return remainder ? words(remainder.charAt(0)) + remainder.slice(1) : summary;
}
