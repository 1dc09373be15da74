// Silences and maintenance windows.

import { get } from "../api.js";
import { changeButton, endSilence, silenceNodes } from "../dialogs.js";
import { h } from "../dom.js";
import { clock, duration, kindName, number, plural, seconds, sentence } from "../format.js";
import {
  badge,
  bullets,
  empty,
  folded,
  heading,
  joined,
  link,
  muted,
  notice,
  pager,
  table,
  time,
  timeSpan,
} from "../parts.js";

const STATES = {
  active: ["info", "Active"],
  pending: ["unread", "Planned"],
  ended: ["unread", "Ended"],
  cancelled: ["unread", "Cancelled"],
};

export const title = () => "Silences";

export const load = (_, { offset }) => get("views/silences", { offset });

export function render({ silences, total }, { offset }) {
  const state = (each) => badge(...STATES[each.cancelled_at ? "cancelled" : each.state]);
  const when = (each) => [
    each.cancelled_at
      ? [h("div", time(each.cancelled_at)), h("div.muted", "Was to start ", time(each.starts_at))]
      : h("div", timeSpan(each.starts_at, each.ends_at)),
    each.state === "active" &&
      h("div.muted", `${duration(seconds(each.ends_at) - clock.now)} left`),
  ];
  const what = (each) => [
    h(
      "div.line",
      muted(`${each.maintenance ? "Maintenance window" : "Silence"} ${each.id}`),
      h("span", covers(each)),
    ),
    each.repeats &&
      h(
        "div.muted",
        `Repeats ${each.every}`,
        each.repeats_until && [", until ", time(each.repeats_until)],
      ),
    (each.comment || each.by) &&
      h("div.muted", [each.comment, each.by && `by ${each.by}`].filter(Boolean).join(" · ")),
    each.targets.filter((x) => x.nodes_total > 1).map(members),
    each.state === "active" && heldBack(each),
    outcome(each),
    h("div.narrow", state(each), when(each)),
  ];
  const end = (each) => each.state !== "ended" && changeButton("End", () => endSilence(each));
  const columns = [
    ["State", state, "wide.tight"],
    ["Covers", what, "main"],
    ["When", when, "wide.tight"],
    [h("span.unseen", "Action"), end, "number.tight"],
  ];
  return [
    heading("Silences", {
      below:
        "A silence holds back alerts. A maintenance window also keeps planned work from counting as loss.",
      actions: [
        changeButton("New silence", () => silenceNodes(false), "primary"),
        changeButton("Plan maintenance", () => silenceNodes(true)),
      ],
    }),
    total
      ? [table(columns, silences, (each) => each.id), pager(total, offset)]
      : empty("Nothing is silenced", "To silence one incident, open it and choose Silence."),
  ];
}

function covers({ key, incident, kinds, targets }) {
  const about = incident
    ? link("incident", incident.id, incident.title)
    : key && "An incident that has resolved";
  const target = ({ name, link: port, nodes }) =>
    port ? link("link", port, name) : nodes.length === 1 ? link("node", nodes[0], name) : name;
  const named = targets.length > 0 && joined(targets.map(target));
  return joined([about, kinds.map(kindName).join(", "), named].filter(Boolean), " on ");
}

const members = ({ name, nodes, nodes_total: total }) =>
  h(
    "details",
    h("summary", `${plural(total, "node")} in ${name}`),
    joined(nodes.map((node) => link("node", node))),
    total > nodes.length && ` and ${number(total - nodes.length)} more, which search finds by name`,
  );

function heldBack({ incidents }) {
  if (!incidents.length) return h("div.muted", "It covers no open incident.");
  const line = ({ id, kind, title: where }) =>
    h("div", "Covers ", link("incident", id, `#${id} ${kindName(kind)}: ${where}`));
  return folded(incidents, 3, (some) => some.map(line), "incident");
}

function outcome({ verdict, came_back_worse: worse, not_checked: unchecked }) {
  if (!verdict) return null;
  const listed = [...worse, ...unchecked];
  if (!listed.length) return h("div", muted(sentence(verdict)));
  const summary = notice(worse.length ? "warning" : "unread", sentence(verdict));
  return h("div", summary, folded(listed, 20, (some) => bullets(some, "assumptions"), "link"));
}
