// A link's charts. The charts that are relevant to its incident come first.

import { chart, setZoom } from "./chart.js";
import { h } from "./dom.js";
import {
  clock,
  counters,
  duration,
  fixed,
  kinds,
  number,
  percent,
  portName,
  ratio,
  seconds,
  span,
  speed,
} from "./format.js";
import { button, choices, empty, section } from "./parts.js";

const HOUR = 3600;
const FIRST = ["raw_ber", "tx_bytes", "tx_stall_seconds", "rx_power_dbm"];
const RANGES = [
  ["1", "1 h"],
  ["6", "6 h"],
  ["24", "24 h"],
  ["168", "7 d"],
  ["720", "30 d"],
  ["8760", "1 y"],
];

/** Returns a function that reads a gauge's points from a history. */
const gauge =
  (name, scale = 1) =>
  ({ values }) =>
    values[name]?.map((x) => (x === null ? null : x * scale));

/** Describes a logarithmic chart of a bit error ratio. A ratio of zero is a gap. */
const berChart = (name, title, note) => ({
  title,
  note,
  points: ({ values }) => values[name]?.map((x) => x || null),
  log: true,
  format: ratio,
  tick: (value) => ratio(value, 0),
});

/** Describes a bar chart of a counter. History has its rate since the point before. */
const countChart = (name, title) => ({
  title,
  note: "count",
  points: ({ time, values }) => {
    let total = 0; // History spreads an event over the points that it may lie in, so round the sum.
    return values[name]?.map((rate, at) => {
      if (rate === null || !at) return null;
      const before = Math.round(total);
      total += rate * (time[at] - time[at - 1]);
      return Math.round(total) - before;
    });
  },
  bars: true,
  least: 2,
});

/** Describes a line chart of a counter that moves on a healthy link. */
const rateChart = (name, { title, unit, scale }) => ({
  title,
  note: unit,
  points: gauge(name, scale),
  least: unit.startsWith("%") ? 10 : 1,
  ifMoved: unit === "per s",
});

// The ends are read at different times, so this is drawn only for an incident that asks for it.
const LOSS = {
  title: "Packets lost",
  note: "share of those sent that the far end did not receive",
  points: ({ values }, far) =>
    far?.values.rx_packets &&
    values.tx_packets?.map((sent, at) => {
      const received = far.values.rx_packets[at];
      return sent && received !== null ? Math.max(1 - received / sent, 0) : null;
    }),
  least: 0.01,
  format: percent,
  tick: percent,
};

// A chart with `bars` or `ifMoved` is hidden while it has only zeros, and one with `ifVaried`
// while it is flat.
const GAUGES = {
  raw_ber: berChart("raw_ber", "Raw BER", "before FEC, as each end receives"),
  rx_power_dbm: {
    title: "Light received",
    note: "dBm, worst lane",
    points: gauge("rx_power_dbm"),
    centred: true,
    least: 4,
    format: (x) => fixed(x, "dBm"),
  },
  effective_ber: berChart("effective_ber", "Effective BER", "after FEC"),
  up: { title: "Link state", note: "1 is up", points: gauge("up"), least: 1, ifVaried: true },
  speed: {
    title: "Speed",
    note: "Gb/s, as trained",
    points: gauge("speed_gbps"),
    least: 1,
    format: speed,
    ifVaried: true,
  },
  heat: {
    title: "Module temperature",
    note: "°C",
    points: gauge("temperature_celsius"),
    centred: true,
    least: 10,
    format: (x) => fixed(x, "°C"),
  },
};

/** Returns the requested range, or the shortest one that starts before the incident. */
export function hoursFor(asked, incident) {
  const needed = incident ? ((clock.now - seconds(incident.began_at)) / HOUR) * 1.2 : 24;
  return asked ?? (RANGES.slice(1).find(([hours]) => hours >= needed) ?? RANGES.at(-1))[0];
}

export function historySection({ ends, time: iso }, hours, incident) {
  const [now, { time }] = [seconds(iso), ends[0].history];
  const known = { ...GAUGES, loss: LOSS };
  for (const [name, each] of Object.entries(counters))
    known[name] = each.unit ? rateChart(name, each) : countChart(name, each.title);
  const asked = kinds[incident?.kind]?.charts ?? [];
  const order = new Set([
    asked.find((name) => name === "loss"), // One counter alone cannot show a loss.
    ...(incident?.findings.map((each) => each.evidence.counter) ?? []),
    ...asked,
    ...FIRST,
    ...Object.keys(counters).filter((name) => !counters[name].unit),
    ...Object.keys({ ...GAUGES, ...counters }),
  ]);
  const marks = incident ? [{ label: "began", time: seconds(incident.began_at) }] : [];
  const models = [...order].flatMap((name) => {
    if (!Object.hasOwn(known, name)) return [];
    const { points, ifVaried, ifMoved, format = number, tick = compact, ...look } = known[name];
    const pointsOf = (end) => points(end.history, ends.find((far) => far !== end)?.history);
    const measured = ends.filter(pointsOf);
    const lines = measured.map((end) => ({ label: portName(end), values: pointsOf(end) }));
    const values = lines.flatMap((line) => line.values);
    const seen = new Set(values.filter((x) => x !== null && !((look.bars || ifMoved) && x === 0)));
    if (seen.size < (ifVaried ? 2 : 1)) return [];
    const forecast = name === "raw_ber" ? forecastOf(incident, now) : null;
    const ahead = forecast ? Math.min((forecast.high - now) * 1.15, now - time[0]) : 0;
    const range = [Math.min(time[0], now - 60), now + ahead];
    const rules = rulesOf(name, measured, format);
    return { ...look, format, tick, time, lines, marks, rules, forecast, span: range };
  });
  const controls = h(
    "div.actions",
    h("span.muted.small.unzoomed", "Drag across a chart to zoom"),
    button("Reset zoom", () => setZoom(null), "reset"),
    choices("Time range", "hours", hours, RANGES),
  );
  const charts = models.map((model, place) => chart({ ...model, height: place ? 150 : 240 }));
  const hint = "Charts fill in as samples are stored, unless history is turned off in the config.";
  const content = charts.length ? h("div.charts", charts) : empty("No history in this range", hint);
  return section("History", [content, counterNotes(ends)], controls);
}

/** Says why a counter has no chart: it stayed at zero, or it is unknown. */
function counterNotes(ends) {
  const note = (text, test) => {
    const names = Object.keys(counters).filter(test);
    const titles = names.map((name) => counters[name].title).join(", ");
    return names.length > 0 && h("p.muted.small", `${text}: ${titles}.`);
  };
  const points = (name) => ends.flatMap((end) => end.history.values[name] ?? []);
  const isUnknown = (name) => ends.every((end) => end.counters[name] === null);
  return [
    note("Stayed at zero", (name) => points(name).includes(0) && !points(name).some(Boolean)),
    note("Unknown, since no source gives them", (x) => isUnknown(x) && !points(x).length),
  ];
}

const compact = (value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumFractionDigits: 2 });

/** Returns a chart's horizontal lines: the lower of the ends' limits, and each end's baseline. */
function rulesOf(name, ends, format) {
  const rule = (label, value, colour) =>
    Number.isFinite(value) ? [{ label: `${label} ${format(value)}`, value, colour }] : [];
  const limit = Math.min(...ends.map((end) => end.limits[name] || Infinity));
  return [
    ...rule("limit", limit, "critical"),
    ...ends.flatMap((end, index) => rule("baseline", end.baseline[name], `end-${index}`)),
  ];
}

function forecastOf(incident, now) {
  const evidence =
    !incident?.resolved_at && incident?.findings.find((x) => x.evidence.hours_to_limit)?.evidence;
  if (!evidence) return null;
  const left = evidence.hours_to_limit;
  const [low, expected, high] = [left.low, left.expected, left.high].map(
    (hours) => now + hours * HOUR,
  );
  const label = `if it keeps rising: ${span(left, (hours) => duration(hours * HOUR))}`;
  return { time: now, value: evidence.raw_ber, limit: evidence.limit, low, expected, high, label };
}
