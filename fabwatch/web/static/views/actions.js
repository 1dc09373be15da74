// What is out of service, what waits for a person, what was done, and the breaker.

import { actionBadge, actionButton, actionDetails, actionName } from "../actions.js";
import { get, send } from "../api.js";
import { ask, authorField, changeButton } from "../dialogs.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { empty, folded, heading, incidentLink, muted, notice, pager, section, table, time } from "../parts.js";

export const title = () => "Actions";

export async function load(_, { offset }) {
  const parts = await Promise.all([get("actions", { offset, limit: 50 }), get("views/actions")]);
  return Object.assign(...parts);
}

export function render(data, { offset }) {
  const { in_effect: inEffect, waiting, breaker, total } = data;
  return [
    heading("Actions", { below: mode(data) }),
    breaker.tripped &&
      h(
        "div.action",
        notice(
          "warning",
          h("b", "The breaker tripped at ", time(breaker.at), ". "),
          `${sentence(breaker.reason)} Nothing is automatic until it is reset.`,
        ),
        changeButton("Reset the breaker", resetBreaker),
      ),
    section(
      "Out of service",
      inEffect.length
        ? list(inEffect, actionButton)
        : empty("None", "fabwatch keeps no link isolated and no host drained."),
    ),
    waiting.length > 0 &&
      section("Waiting", folded(waiting, 50, (some) => list(some, actionButton), "action")),
    total > 0 && section("History", [list(data.actions), pager(total, offset)]),
  ];
}

function mode({ actuators, automatic }) {
  if (!actuators.length) return "No actuator is configured, so fabwatch changes nothing.";
  const asks = automatic.length
    ? `Automatic: ${automatic.join(" and ")}.`
    : "Nothing is automatic: each action waits for a person.";
  return `${asks} Actuators: ${actuators.join(", ")}.`;
}

function list(actions, buttonOf = () => null) {
  const what = (each) => [
    h("div", actionName(each), each.incident && [" for ", incidentLink(each.incident)]),
    each.comment && h("div.muted", each.comment),
    actionDetails(each),
    each.ended_at && h("div.muted", "Ended at ", time(each.ended_at), "."),
    h("div.narrow", actionBadge(each), " ", time(each.at), ` by ${each.by}`),
  ];
  const columns = [
    ["State", actionBadge, "wide.tight"],
    ["Action", what, "main"],
    ["By", (each) => each.by, "wide"],
    ["When", (each) => time(each.at), "wide.tight"],
    [h("span.unseen", "Change"), (each) => buttonOf(each) || "", "number.tight"],
  ];
  return table(columns, actions, (each) => each.id);
}

const resetBreaker = () =>
  ask({
    title: "Reset the breaker",
    text: "Automatic actions begin again, for faults that are still open too. First find out what the faults had in common.",
    fields: authorField(),
    verb: "Reset",
    done: "The breaker is reset.",
    submit: (values) => send("POST", "actions/breaker/reset", values),
  });
