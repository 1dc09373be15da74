// What fails most: failure rates by group, which repairs held, and the spares to keep.

import { get } from "../api.js";
import { h } from "../dom.js";
import { estimate, number, plural, words } from "../format.js";
import { badge, choices, empty, incidentLink, link, muted, notice, pager, section, table, time } from "../parts.js";
import { questionHeading } from "../questions.js";

const FIELDS = "part batch vendor firmware length medium speed rack switch age".split(" ");
const PERIODS = [
  ["30d", "30 days"],
  ["91d", "Quarter"],
  ["", "Year"],
];
const OUTCOMES = { failed: "Failed its test", came_back: "Came back within 30 days" };
const YEAR = 8766; // Hours.

export const title = () => "What fails most";
export const noRefresh = true;
export const load = (_, { since, by, offset }) => get("fleet", { since, by, offset, limit: 50 });

const digits = (value) =>
  value >= 10 ? number(value) : value.toLocaleString("en-US", { maximumSignificantDigits: 2 });
const count = (title, key, style = "") => [title, (each) => number(each[key]), `number.${style}`];

export function render(data, { since = "", offset }) {
  const top = questionHeading("fleet", data.summary, choices("Period", "since", since, PERIODS));
  if (!data.all) return top;
  const fields = choices("Group by", "by", data.by, FIELDS.map((x) => [x, words(x)]));
  const shared = `Not counted: ${plural(data.shared_failures, "fault")} that many links shared.`;
  return [
    top,
    data.worse.map(worse),
    section(
      "Failure rates",
      [fields, groups(data), pager(data.total, offset)],
      muted("With 95% ranges. ", data.shared_failures > 0 && shared),
    ),
    section("Repairs", repairs(data)),
    section("Spares", spares(data.spares), muted("Enough in 19 of 20 quarters")),
  ];
}

const worse = (group) =>
  notice(
    "warning",
    h("b", `${words(group.by)} ${group.name} is worse. `),
    `${number(group.links_failed)} of its ${plural(group.links, "link")} failed. `,
    `At the rate of other links, ${digits(group.links_failed_expected)} would have. `,
    group.explains.length > 0 && muted(`They also make others look worse: ${group.explains.join(", ")}.`),
  );

function groups({ groups, all, by }) {
  const name = (each) => [
    by === "switch" && each !== total && each.name !== "unknown" ? link("node", each.name) : each.name,
    each.worse && [" ", badge("warning", "Worse")],
  ];
  const between = ({ mtbf_hours: hours }) =>
    hours.expected ? estimate(hours, (x) => digits(x / YEAR)) : `over ${digits(hours.low / YEAR)}`;
  const total = { ...all, name: "All links" };
  const columns = [
    [words(by), name, "main"],
    count("Links", "links", "wide"),
    count("Failures", "failures"),
    ["Per link-year", (each) => estimate(each.failures_per_link_year, digits), "number"],
    ["Years between failures", between, "number.wide"],
  ];
  return table(columns, [...groups, total]);
}

function repairs({ repairs, failed_repairs: failed }) {
  if (!repairs.length) return empty("None", "No repair was recorded in this period.");
  const columns = [
    ["Repair", (each) => words(each.name), "main"],
    count("Made", "repairs"),
    count("Held", "held"),
    count("Failed its test", "failed"),
    count("Came back", "came_back"),
    count("Not tested", "untested", "wide"),
  ];
  const failures = [
    ["Link", (each) => [each.link, ", ", incidentLink(each.incident)], "main"],
    ["Repaired", (each) => time(each.time), "wide.tight"],
    ["Outcome", (each) => OUTCOMES[each.outcome]],
  ];
  const summary = h("summary", `${plural(failed.length, "repair")} did not hold`);
  return [table(columns, repairs), failed.length > 0 && h("details", summary, table(failures, failed))];
}

function spares(parts) {
  if (!parts.length) return empty("Unknown", "No module or cable list gives a part number.");
  const columns = [
    ["Part", (each) => each.part, "main"],
    count("In service", "in_service", "wide"),
    count("Replaced", "replaced", "wide"),
    count("Replaced or failed", "used"),
    ["Spares", (each) => (each.spares === null ? "Needs a week of records" : number(each.spares)), "number"],
  ];
  return table(columns, parts);
}
