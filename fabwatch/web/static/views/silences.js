// Silences and maintenance windows.

import { get } from "../api.js";
import { changeButton, endSilence, silenceNodes } from "../dialogs.js";
import { h } from "../dom.js";
import { clock, duration, kindName, seconds, sentence } from "../format.js";
import {
  badge,
  bullets,
  empty,
  heading,
  joined,
  link,
  muted,
  notice,
  pager,
  table,
  time,
} from "../parts.js";

const STATES = {
  active: ["info", "Active"],
  pending: ["unread", "Planned"],
  ended: ["unread", "Ended"],
};

export const title = () => "Silences";

export const load = (_, { offset }) => get("views/silences", { offset });

export function render({ silences, total }, { offset }) {
  const state = (each) => badge(...STATES[each.state]);
  const when = (each) => [
    h("div", time(each.starts_at), " to ", time(each.ends_at)),
    each.state === "active" &&
      h("div.muted", `${duration(seconds(each.ends_at) - clock.now)} left`),
  ];
  const what = (each) => [
    h("div.line", h("span", covers(each)), each.maintenance && h("span.tag", "Maintenance")),
    (each.comment || each.by) &&
      h("div.muted", [each.comment, each.by && `by ${each.by}`].filter(Boolean).join(" · ")),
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

function covers({ key, incident, kinds, nodes }) {
  const about = incident
    ? link("incident", incident.id, incident.title)
    : key && "An incident that has resolved";
  return joined([about, kinds.map(kindName).join(", "), nodes.join(" ")].filter(Boolean), " on ");
}

function outcome({ verdict, came_back_worse: worse, not_checked: unchecked }) {
  if (!verdict) return null;
  const listed = [...worse, ...unchecked];
  if (!listed.length) return h("div", muted(sentence(verdict)));
  const summary = notice(worse.length ? "warning" : "unread", sentence(verdict));
  return h("div", summary, bullets(listed.slice(0, 20), "assumptions"));
}
