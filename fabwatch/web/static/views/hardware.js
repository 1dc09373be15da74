// The views of hardware: a switch or a host with its links, and one link.

import { get } from "../api.js";
import { bouncesSection, cableCard, linkState } from "../cable.js";
import { changeButton, incidentButtons, silenceNodes, whatIf } from "../dialogs.js";
import { h } from "../dom.js";
import { kindName, kinds, percent, plural, portName, ratio, speed, symptom, words } from "../format.js";
import { historySection, hoursFor } from "../history.js";
import {
  address,
  badge,
  button,
  empty,
  heading,
  incidentList,
  incidentsLink,
  isOnTrial,
  joined,
  link,
  linkButton,
  meter,
  muted,
  notice,
  pager,
  portLink,
  repairNotice,
  section,
  stateBadge,
  table,
  tags,
  twoColumns,
} from "../parts.js";

const ROWS = 200;
const NO_PAST = "fabwatch has no record of an earlier fault on this link.";
const NO_BOUNCES = "It was not seen to go down in this range.";

const linkTitle = ({ ends }) => ends.map(portName).join(" ↔ ");

export const node = {
  title: ({ name }) => name,
  load: (name, { offset }) => get("views/node", { name, offset, limit: ROWS }),
  render: renderNode,
};

export const oneLink = {
  title: linkTitle,
  load: (name, { hours }) => get("link", { name, hours: hoursFor(hours) }),
  render: renderLink,
};

function renderNode(node, { offset }) {
  const { name, jobs, incidents } = node;
  const guid = node.ports.find((port) => port.guid)?.guid;
  const traits = [
    words(node.role ?? "node"),
    node.rack && h("a", { href: address("map", undefined, { rack: node.rack }) }, `rack ${node.rack}`),
    node.chassis && `in ${node.chassis}`,
    node.role !== "host" && guid,
  ];
  const fault = ({ severity, kind }) =>
    severity === "affected" ? `Hit by ${kinds[kind].label}` : kindName(kind);
  const health = ({ incident, state, ignored }) =>
    incident && (incident.severity !== "affected" || state === "up")
      ? link("incident", incident.id, badge(incident.severity, fault(incident)))
      : linkState(state, ignored);
  const unresolved = { node: name, state: "unresolved" };
  const more =
    node.incidents_total > incidents.length && incidentsLink(`See all ${node.incidents_total}`, unresolved);
  const label = (port) => port.label && muted(` ${port.label}`);
  const columns = [
    ["Port", (port) => [portLink({ ...port, node: name }, port.port), label(port)], "tight"],
    ["State", health, "tight"],
    ["Far end", ({ peer }) => peer && link("node", peer.node, portName(peer))],
    ["Cable", (port) => port.cable, "wide"],
    ["Speed", (port) => speed(port.speed_gbps), "wide.number"],
    ["Load", ({ load }) => (load === null ? null : meter(load, percent(load))), "wide.number"],
    ["Stall", (port) => percent(port.stall), "wide.number"],
    ["Raw BER", (port) => ratio(port.raw_ber), "wide.number"],
  ];
  return [
    heading(name, {
      above: muted(joined(traits.filter(Boolean), " · ")),
      below: jobs.length > 0 && ["Running ", joined(jobs.map((job) => link("job", job)))],
      actions: [
        linkButton("Show on the map", address("map", undefined, { node: name })),
        linkButton("Past incidents", address("incidents", undefined, { node: name })),
        changeButton("Plan maintenance", () => silenceNodes(true, name)),
        button("Safe to take down?", () => whatIf(name, "node")),
      ],
    }),
    incidents.length > 0 && section("Incidents", incidentList(incidents), more),
    section(
      "Links",
      [table(columns, node.ports, (port) => port.port), pager(node.total, offset, ROWS)],
      muted(plural(node.total, "port")),
    ),
  ];
}

function renderLink(data, { hours }) {
  const name = portName(data.ends[0]);
  // The buttons act on the first, so the link's own fault comes before one that it only suffers.
  const isOwn = ({ ports }) => ports.map(portName).includes(name);
  const open = data.incidents.filter((x) => !x.resolved_at).sort((a, b) => isOwn(b) - isOwn(a));
  const past = data.incidents.filter((each) => each.resolved_at);
  const onTrial = past.filter(isOnTrial);
  const clear = data.link.ignored
    ? badge("unread", "Ignored, so it raises nothing")
    : data.state === "up" && badge("ok", "No open incident");
  const all = past.length > 0 && incidentsLink("See all", { link: name });
  const warning = (each) =>
    notice(
      each.severity,
      h("b", `${kindName(each.kind)}. `),
      `${symptom({ ...each, title: linkTitle(data) })}. `,
      link("incident", each.id, "Open the incident"),
    );
  return [
    heading(linkTitle(data), {
      above: [
        muted("Link"),
        open.length ? tags(open[0]) : onTrial.length ? stateBadge(onTrial[0]) : clear,
      ],
      actions: [
        open.length > 0 && incidentButtons(open[0], name),
        changeButton("Plan maintenance", () => silenceNodes(true, name)),
        button("Safe to unplug?", () => whatIf(name)),
      ],
    }),
    open.map(warning),
    [...open, ...onTrial].map(repairNotice),
    cableCard(data),
    historySection(data, hoursFor(hours), open[0]),
    twoColumns(
      section("Past incidents", past.length ? incidentList(past) : empty("None", NO_PAST), all),
      bouncesSection(data) ?? section("Bounces", empty("None", NO_BOUNCES)),
    ),
    limitsSection(data.rules.filter((each) => each.source !== "default")),
  ];
}

function limitsSection(changed) {
  const columns = [
    ["Key", (each) => each.key],
    ["Value", (each) => each.value],
    ["From", ({ override }) => (override ? `override ${override}` : "the config's rules")],
  ];
  const others = muted("The others are the defaults");
  return changed.length > 0 && section("Limits", table(columns, changed), others);
}
