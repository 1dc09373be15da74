// One link, faulty or not.

import { get } from "../api.js";
import { bouncesSection, cableCard } from "../cable.js";
import { incidentButtons, silenceNodes, whatIf } from "../dialogs.js";
import { h } from "../dom.js";
import { kindName, portName, symptom } from "../format.js";
import { historySection, hoursFor } from "../history.js";
import {
  badge,
  button,
  empty,
  heading,
  incidentList,
  link,
  muted,
  notice,
  section,
  tags,
} from "../parts.js";

export const title = ({ ends }) => ends.map(portName).join(" ↔ ");

export const load = (name, { hours }) => get("link", { name, hours: hoursFor(hours) });

export function render(data, { hours }) {
  const name = portName(data.ends[0]);
  const open = data.incidents.filter((each) => !each.resolved_at);
  const past = data.incidents.filter((each) => each.resolved_at);
  const warning = (each) =>
    notice(
      each.severity,
      h("b", `${kindName(each.kind)}. `),
      `${symptom({ ...each, title: title(data) })}. `,
      link("incident", each.id, "Open the incident"),
    );
  return [
    heading(title(data), {
      above: [
        muted("Link"),
        open.length ? tags(open[0]) : data.state === "up" && badge("ok", "No open incident"),
      ],
      actions: [
        open.length > 0 && incidentButtons(open[0], true, name),
        button("Plan maintenance", () => silenceNodes(true, name)),
        button("Safe to unplug?", () => whatIf(name)),
      ],
    }),
    open.map(warning),
    cableCard(data),
    historySection(data, hoursFor(hours), open[0]),
    h(
      "div.columns",
      { key: "columns" },
      h(
        "div",
        section(
          "Past incidents",
          past.length
            ? incidentList(past)
            : empty("None", "fabwatch has no record of an earlier fault on this link."),
        ),
      ),
      h(
        "div",
        bouncesSection(data) ??
          section("Bounces", empty("None", "It was not seen to go down in this range.")),
      ),
    ),
  ];
}
