// A link as a technician looks for it: both ends, and the cable between them.

import { h } from "./dom.js";
import { fixed, number, percent, plural, portName, ratio, speed } from "./format.js";
import { badge, facts, folded, link, muted, section, table, time } from "./parts.js";

const BOUNCES_SHOWN = 8;

const LINK_STATES = {
  up: ["ok", "Up"],
  "not active": ["critical", "Not active"],
  down: ["critical", "Down"],
  "shut down": ["unread", "Shut down"],
  unknown: ["unread", "State unknown"],
};

export function linkState(state, ignored) {
  const [style, text] = LINK_STATES[state];
  return ignored ? badge("unread", `${text}, ignored`) : badge(style, text);
}

export function place(port) {
  return [port.rack && `rack ${port.rack}`, port.label && `panel ${port.label}`]
    .filter(Boolean)
    .join(", ");
}

/** `actAt` names the end to start at. */
export function cableCard({ link: cable, ends, state, is_read: isRead }, actAt) {
  const traits = [
    cable.speed_gbps && speed(cable.speed_gbps),
    cable.lanes && plural(cable.lanes, "lane"),
    cable.medium,
    cable.tier,
  ];
  const middle = h(
    "div.wire",
    h("b", cable.cable ? `Cable ${cable.cable}` : "No cable label"),
    h("div.strand", linkState(state, cable.ignored)),
    muted(traits.filter(Boolean).join(" · ")),
    !isRead && muted("Not being read, so its values may be old."),
  );
  const unknown = h(
    "div.end",
    h("h3.muted", "Far end unknown"),
    h("p.muted", "Neither discovery nor a cabling plan says where this port leads."),
  );
  const [a, b] = ends.map((end) => endPanel(end, portName(end) === actAt));
  return h("div.card.cable", { key: "cable" }, a, middle, b ?? unknown);
}

function endPanel(end, first) {
  const { values, module } = end;
  return h(
    "div.end",
    h(
      "h3",
      h("span", link("node", end.node), muted(" port "), end.port),
      first && h("span.tag.strong", "Start at this end"),
    ),
    facts([
      ["Rack", end.rack],
      ["Panel label", end.label],
      ["Module", module && [module.vendor, module.part].filter(Boolean).join(" ")],
      ["Serial", module?.serial],
      ["Length", module?.length_m && `${module.length_m} m`],
      ["GUID", end.guid],
      ["LID", end.lid],
      ["GPU", end.gpu],
      ["Last down because", end.down_reason],
      ["Raw BER", ratio(values.raw_ber)],
      ["Light in", fixed(values.rx_power_dbm, "dBm")],
      ["Light out", fixed(values.tx_power_dbm, "dBm")],
      ["Temperature", fixed(values.temperature_celsius, "°C")],
      ["Load", percent(values.load)],
      ["Stall", percent(values.stall)],
    ]),
  );
}

export function bouncesSection({ bounces, earlier_downs: earlier }) {
  if (!bounces.length) return null;
  const columns = [
    ["Seen at", (each) => time(each.time)],
    ["Downs", (each) => number(each.times), "number"],
    ["Why", (each) => (each.explained ? "Restart, shutdown or maintenance" : "Unexplained")],
  ];
  const total = bounces.reduce((sum, each) => sum + each.times, 0);
  return section(
    "Bounces",
    folded([...bounces].reverse(), BOUNCES_SHOWN, (some) => table(columns, some), "row"),
    muted(`${number(total + earlier)} in this range`, earlier > 0 && `; the latest ${number(total)} are listed`),
  );
}
