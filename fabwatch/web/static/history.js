// A link's charts. The charts that are relevant to its incident come first.

import { chart, setZoom } from "./chart.js";
import { h } from "./dom.js";
import {
  clock,
  kinds,
  duration,
  fixed,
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

const exponent = (value) => ratio(value, 0);
const gauge =
  (name, scale = 1) =>
  ({ values }) =>
    values[name]?.map((x) => (x === null ? null : x * scale));
const positive =
  (name) =>
  ({ values }) =>
    values[name]?.map((x) => x || null);

/** A rate stands for the time since the point before. */
const count =
  (...names) =>
  ({ time, values }) => {
    const rates = names.map((name) => values[name]).find(Boolean);
    return rates?.map((rate, at) =>
      rate === null || !at ? null : Math.round(rate * (time[at] - time[at - 1]) * 100) / 100,
    );
  };

// A chart with `ifAny` is hidden while it has only zeros, and one with `ifVaried` while it is flat.
const CHARTS = {
  raw_ber: {
    title: "Raw BER",
    note: "before FEC, as each end receives",
    of: positive("raw_ber"),
    log: true,
    format: ratio,
    tick: exponent,
  },
  traffic: {
    title: "Traffic sent",
    note: "Gb/s",
    of: gauge("tx_bytes", 8e-9),
    least: 1,
    format: speed,
  },
  stall: {
    title: "Stall",
    note: "share of time unable to send",
    of: gauge("tx_stall_seconds"),
    least: 0.1,
    format: percent,
    tick: percent,
  },
  rx_power_dbm: {
    title: "Light received",
    note: "dBm, worst lane",
    of: gauge("rx_power_dbm"),
    centred: true,
    least: 4,
    format: (x) => fixed(x, "dBm"),
  },
  downs: {
    title: "Link downs",
    note: "count",
    of: count("link_downs"),
    bars: true,
    least: 2,
    ifAny: true,
  },
  transitions: {
    title: "Changes of state",
    note: "downs and ups",
    of: count("link_transitions"),
    bars: true,
    least: 2,
    ifAny: true,
  },
  effective_ber: {
    title: "Effective BER",
    note: "after FEC",
    of: positive("effective_ber"),
    log: true,
    format: ratio,
    tick: exponent,
  },
  symbols: {
    title: "Symbol errors",
    note: "count",
    of: count("symbol_errors"),
    bars: true,
    least: 2,
    ifAny: true,
  },
  packets: {
    title: "Bad packets",
    note: "count",
    of: count("rx_errors"),
    bars: true,
    least: 2,
    ifAny: true,
  },
  codewords: {
    title: "Uncorrected codewords",
    note: "count",
    of: count("uncorrected_codewords"),
    bars: true,
    least: 2,
    ifAny: true,
  },
  up: { title: "Link state", note: "1 is up", of: gauge("up"), least: 1, ifVaried: true },
  speed: {
    title: "Speed",
    note: "Gb/s, as trained",
    of: gauge("speed_gbps"),
    least: 1,
    format: speed,
    ifVaried: true,
  },
  heat: {
    title: "Module temperature",
    note: "°C",
    of: gauge("temperature_celsius"),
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
  const forecast = forecastOf(incident, now);
  const marks = incident ? [{ label: "began", time: seconds(incident.began_at) }] : [];
  const models = [...order].flatMap((name) => {
    const { of, ifAny, ifVaried, ...look } = CHARTS[name];
    const lines = ends
      .map((end) => ({ label: portName(end), values: of(end.history) }))
      .filter((x) => x.values);
    const seen = new Set(
      lines.flatMap((line) => line.values).filter((x) => x !== null && !(ifAny && x === 0)),
    );
    if (seen.size < (ifVaried ? 2 : 1)) return [];
    const ahead = name === "raw_ber" ? forecast : null;
    const last = ahead ? Math.min(now + (ahead.high - now) * 1.15, now + (now - time[0])) : now;
    const rules = rulesOf(
      name,
      ends.filter((end) => of(end.history)),
    );
    return [
      {
        format: number,
        tick: compact,
        ...look,
        time,
        lines,
        marks,
        rules,
        forecast: ahead,
        span: [Math.min(time[0], now - 60), last],
      },
    ];
  });
  const controls = h(
    "div.actions",
    h("span.muted.small.wide.unzoomed", "Drag across a chart to zoom"),
    button("Reset zoom", () => setZoom(null), "reset"),
    choices("Time range", "hours", hours, RANGES),
  );
  const content = models.length
    ? h(
        "div.charts",
        models.map((model, place) => chart({ ...model, height: place ? 150 : 240 })),
      )
    : empty(
        "No history in this range",
        "Charts fill in as samples are stored, unless history is turned off in the config.",
      );
  return section("History", content, controls);
}

const compact = (value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumFractionDigits: 2 });

function rulesOf(name, ends) {
  const { format = number } = CHARTS[name];
  const baseline = ({ baseline: { [name]: value } }, index) => ({
    label: `baseline ${format(value)}`,
    value,
    colour: `end-${index}`,
  });
  const baselines = ends.map(baseline).filter((rule) => Number.isFinite(rule.value));
  const limits = ends.map((end) => end.limits[name]).filter(Boolean);
  const limit = Math.min(...limits);
  return [
    ...(limits.length
      ? [{ label: `limit ${format(limit)}`, value: limit, colour: "critical" }]
      : []),
    ...baselines,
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
