// One incident: what to do, where, what it costs, and why fabwatch thinks so.

import { actionsSection } from "../actions.js";
import { get } from "../api.js";
import { bouncesSection, cableCard } from "../cable.js";
import { incidentButtons, whatIf } from "../dialogs.js";
import { h } from "../dom.js";
import {
  age,
  estimate,
  isBlindSpot,
  kindName,
  number,
  percent,
  plural,
  symptom,
  words,
} from "../format.js";
import { historySection, hoursFor } from "../history.js";
import { evidenceCard, notesSection, timelineSection } from "../incident_record.js";
import {
  address,
  awaitsRepair,
  bullets,
  button,
  card,
  facts,
  folded,
  heading,
  here,
  incidentLink,
  incidentList,
  incidentState,
  incidentsLink,
  joined,
  link,
  muted,
  notice,
  portLink,
  repairNotice,
  section,
  sourcesLink,
  stateBadge,
  tags,
  time,
  twoColumns,
} from "../parts.js";
import { changesBefore } from "./changes.js";
import { excerpt } from "./map.js";

const NODES_LISTED = 40;
const JOBS_LISTED = 20;
const OTHERS_LISTED = 5;

export const title = ({ incident }) => `${kindName(incident.kind)}: ${incident.title}`;

export async function load(id, parameters) {
  const incident = await get("views/incident", { id, whole: parameters.whole });
  const hours = hoursFor(parameters.hours, incident);
  const spreads =
    !incident.resolved_at && (incident.kind === "congestion" || incident.ports_total > 2);
  const [cable, map] = await Promise.all([
    incident.link && get("link", { name: incident.link, hours }),
    spreads ? get("views/map", { incident: id }) : null,
  ]);
  return { incident, cable, map, hours };
}

export function render({ incident, cable, map, hours }) {
  const others = cable ? cable.incidents.filter((each) => each.id !== incident.id) : [];
  const actAt = !incident.resolved_at && incident.findings.map((x) => x.evidence.act_at).find(Boolean);
  const began = muted(
    `Incident ${incident.id} · began `,
    time(incident.began_at),
    `, ${age(incident.began_at)} ago`,
  );
  const congested = incident.kind === "congestion";
  const mapAddress = address("map", undefined, { incident: incident.id });
  const whole = h("a", { href: mapAddress }, "Open in the map");
  const everyOther = incidentsLink("See all", { link: incident.link });
  const past = (some) => folded(some, OTHERS_LISTED, incidentList, "incident");
  const affected = congested ? "Victims" : "Ports affected";
  return [
    heading(incident.title, {
      above: [stateBadge(incident), h("b", kindName(incident.kind)), began, tags(incident)],
      below: symptom(incident),
      actions: actions(incident),
    }),
    notices(incident),
    notesSection(incident),
    advice(incident),
    changesBefore(incident),
    actionsSection(incident),
    cable && cableCard(cable, actAt),
    cable && historySection(cable, hours, incident),
    map?.lines.length > 0 &&
      section(congested ? "Congestion tree" : "The links involved", excerpt(map), whole),
    twoColumns(
      [
        section("Evidence", evidenceCard(incident.findings)),
        !cable && portsSection("Ports involved", incident.ports, incident.ports_total),
        portsSection(affected, incident.affected_ports, incident.affected_ports_total),
        cable && bouncesSection(cable),
      ],
      [
        !isBlindSpot(incident.kind) && section("Cost and assumptions", cost(incident.impact)),
        timelineSection(incident),
        others.length > 0 && section("Other incidents on this link", past(others), everyOther),
      ],
    ),
  ];
}

function actions(incident) {
  const live = !incident.resolved_at;
  return [
    incidentButtons(incident),
    live && incident.link && button("Safe to unplug?", () => whatIf(incident.link)),
  ];
}

function notices(incident) {
  const { merged_into: whole, silenced_until: until, resolved_at: resolved } = incident;
  const silences = link("silences", undefined, "See the silences");
  return [
    whole && notice("info", "This turned out to be part of ", incidentLink(whole), "."),
    awaitsRepair(incident) &&
      notice("info", "The link is isolated, and waits for a repair. After it, choose Mark repaired."),
    until &&
      !resolved &&
      notice("info", "Silenced until ", time(until), ": no alerts are sent. ", silences),
    repairNotice(incident),
  ];
}

function advice(incident) {
  const part = (label, text) => h("div", h("div.eyebrow", label), h("p", text));
  const unseen = ["Faults may go unnoticed while this lasts. ", sourcesLink("See the sources.")];
  return h(
    `div.card.advice.${incidentState(incident)[0]}`,
    { key: "advice" },
    part(incident.resolved_at ? "What was advised" : "What to do", h("b", incident.action)),
    part("Likely cause", incident.cause),
    isBlindSpot(incident.kind) ? part("What it means", unseen) : part("Cost", incident.cost),
  );
}

function cost(impact) {
  const { jobs, job_titles: titles, money } = impact;
  const named = (job) => link("job", job, Object.hasOwn(titles, job) ? `${job} (${titles[job]})` : job);
  const wastes = Object.entries(impact.gpu_hours_lost_to).map(
    ([to, hours]) => `${words(to).toLowerCase()} ${number(hours.expected)}`,
  );
  const figures = [
    ["Jobs", jobs.length > 0 && folded(jobs, JOBS_LISTED, (some) => joined(some.map(named)), "job")],
    [
      impact.jobs_ended?.length || !impact.gpus_lost.high ? "GPUs that lost work" : "GPUs slowed",
      impact.gpus_affected > 0 &&
        `${number(impact.gpus_affected)}, by ${estimate(impact.utilization_loss, percent)}`,
    ],
    ["GPUs at risk", number(impact.gpus_at_risk)],
    ["GPUs lost now", estimate(impact.gpus_lost)],
    ["GPU-hours lost", estimate(impact.gpu_hours_lost)],
    ["Lost to", wastes.length > 1 && wastes.join(", ")],
    ["Worth", money && `${estimate(money.lost)} ${money.currency}`],
    ["GPUs that cannot be scheduled", impact.gpus_stranded > 0 && number(impact.gpus_stranded)],
    ...impact.observed.map((x) => [
      `Measured in ${x.job}`,
      `${percent(x.utilization_loss)} lost, ${x.agrees ? "as estimated" : "unlike the estimate"}`,
    ]),
  ];
  const unknown = h("p", "Too little is known to tie a job to this, so its cost is unknown.");
  const assumed = impact.assumptions.length > 0 && bullets(impact.assumptions, "assumptions");
  return card(impact.priced ? facts(figures) : unknown, assumed);
}

function portsSection(name, ports, total) {
  if (!total) return null;
  const byNode = new Map(ports.map((port) => [port.node, []]));
  for (const port of ports) byNode.get(port.node).push(port);
  const named = (port) => portLink(port, port.label ? `${port.port} (${port.label})` : port.port);
  const rack = (port) => port.rack && muted(`(rack ${port.rack})`);
  const row = ([node, own]) =>
    h("div", link("node", node), rack(own[0]), " ", joined(own.map(named)));
  const rows = [...byNode].sort(
    (a, b) => b[1].length - a[1].length || a[0].localeCompare(b[0], "en", { numeric: true }),
  );
  const list = (some) => h("div.card.padded", h("div.ports", some.map(row)));
  const all = h("a", { href: here({ whole: "true" }) }, "See all");
  const count =
    total > ports.length
      ? [`The first ${number(ports.length)} of ${number(total)} · `, all]
      : plural(total, "port");
  return section(name, folded(rows, NODES_LISTED, list, "node"), muted(count));
}
