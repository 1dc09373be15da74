// What fails next: the links to see to in the next maintenance window, and how such lists have done.

import { get } from "../api.js";
import { h } from "../dom.js";
import { few, number, percent, plural, sentence } from "../format.js";
import { empty, muted, pager, portLink, section, table } from "../parts.js";
import { questionHeading } from "../questions.js";

export const title = () => "What fails next";
export const noRefresh = true;
export const load = (_, { offset }) => get("risk", { offset, limit: 50 });

const small = (...text) => h("div.muted.small", ...text);
const list = (...parts) => parts.filter(Boolean).join(", ");

export function render(data, { offset }) {
  const judged = `${plural(data.links_judged, "link")} in service with no open incident`;
  const none = data.method === "model" ? "shows a sign of failing" : "has a failure on record";
  return [
    questionHeading("risk", data.summary),
    section(
      "For the next maintenance window",
      data.total ? [links(data.links), pager(data.total, offset)] : empty("None", `No link among them ${none}.`),
      muted(`From ${judged}`),
    ),
    data.plain_rule && section("Tested forward in time", scores(data)),
  ];
}

function end(place) {
  const panel = place.panel !== place.port && `panel ${place.panel}`;
  const where = list(place.rack && `rack ${place.rack}`, panel, place.part, place.serial);
  return h("div", portLink(place), " ", h("span.muted.small", where));
}

function links(items) {
  const where = (each) => [end(each.at), each.far_end && end(each.far_end), each.cable && small(`Cable ${each.cable}`)];
  const jobs = (each) =>
    each.jobs && (each.jobs.length ? [few(each.jobs, 3), small(plural(each.gpus, "GPU"))] : "None");
  const columns = [
    ["Link", where, "main"],
    ["Why", (each) => each.reasons.map((text) => h("div", sentence(text)))],
    ["Jobs now", jobs, "wide"],
    ["Chance in a week", (each) => percent(each.chance), "number.wide"],
    ["GPU-hours at risk", (each) => number(each.gpu_hours_at_risk), "number.wide"],
  ];
  return table(columns, items, (each) => each.link);
}

function scores({ model, plain_rule: rule }) {
  const columns = [
    ["List", (each) => each.name, "main"],
    ["Weeks", (each) => number(each.weeks), "number.wide"],
    ["Links listed", (each) => number(each.listed), "number.wide"],
    ["Warned within a week", (each) => number(each.hits), "number.wide"],
    ["Precision", (each) => percent(each.precision), "number"],
    ["Recall", (each) => percent(each.recall), "number"],
  ];
  const rows = [model && { ...model, name: "Model" }, { ...rule, name: "Links that failed before" }];
  return table(columns, rows.filter(Boolean));
}
