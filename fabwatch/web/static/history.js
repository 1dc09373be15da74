// A link's charts. The charts that are relevant to its incident come first.

import { chart, setZoom } from "./chart.js";
import { h } from "./dom.js";
import {
  clock,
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
const countChart = (name, title, note = "count") => ({
  title,
  note,
  points: ({ time, values }) =>
    values[name]?.map((rate, at) =>
      rate === null || !at ? null : Math.round(rate * (time[at] - time[at - 1]) * 100) / 100,
    ),
  bars: true,
  least: 2,
});

// A bar chart is hidden while it has only zeros, and one with `ifVaried` while it is flat.
const CHARTS = {
  raw_ber: berChart("raw_ber", "Raw BER", "before FEC, as each end receives"),
  traffic: {
    title: "Traffic sent",
    note: "Gb/s",
    points: gauge("tx_bytes", 8e-9),
    least: 1,
    format: speed,
  },
  stall: {
    title: "Stall",
    note: "share of time unable to send",
    points: gauge("tx_stall_seconds"),
    least: 0.1,
    format: percent,
    tick: percent,
  },
  rx_power_dbm: {
    title: "Light received",
    note: "dBm, worst lane",
    points: gauge("rx_power_dbm"),
    centred: true,
    least: 4,
    format: (x) => fixed(x, "dBm"),
  },
  downs: countChart("link_downs", "Link downs"),
  transitions: countChart("link_transitions", "Changes of state", "downs and ups"),
  effective_ber: berChart("effective_ber", "Effective BER", "after FEC"),
  symbols: countChart("symbol_errors", "Symbol errors"),
  packets: countChart("rx_errors", "Bad packets"),
  codewords: countChart("uncorrected_codewords", "Uncorrected codewords"),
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
  const order = new Set([...(kinds[incident?.kind]?.charts ?? []), ...Object.keys(CHARTS)]);
  const marks = incident ? [{ label: "began", time: seconds(incident.began_at) }] : [];
  const models = [...order].flatMap((name) => {
    const { points, ifVaried, format = number, tick = compact, ...look } = CHARTS[name];
    const measured = ends.filter((end) => points(end.history));
    const lines = measured.map((end) => ({ label: portName(end), values: points(end.history) }));
    const values = lines.flatMap((line) => line.values);
    const seen = new Set(values.filter((x) => x !== null && !(look.bars && x === 0)));
    if (seen.size < (ifVaried ? 2 : 1)) return [];
    const forecast = name === "raw_ber" ? forecastOf(incident, now) : null;
    const ahead = forecast ? Math.min((forecast.high - now) * 1.15, now - time[0]) : 0;
    const range = [Math.min(time[0], now - 60), now + ahead];
    const rules = rulesOf(name, measured, format);
    return { ...look, format, tick, time, lines, marks, rules, forecast, span: range };
  });
  const controls = h(
    "div.actions",
    h("span.muted.small.wide.unzoomed", "Drag across a chart to zoom"),
    button("Reset zoom", () => setZoom(null), "reset"),
    choices("Time range", "hours", hours, RANGES),
  );
  const charts = models.map((model, place) => chart({ ...model, height: place ? 150 : 240 }));
  const hint = "Charts fill in as samples are stored, unless history is turned off in the config.";
  const content = charts.length ? h("div.charts", charts) : empty("No history in this range", hint);
  return section("History", content, controls);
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
  const label = `forecast: ${span(left, (hours) => duration(hours * HOUR))}`;
  return { time: now, value: evidence.raw_ber, limit: evidence.limit, low, expected, high, label };
}
