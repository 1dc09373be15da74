// Taking a link or a host out of service, and bringing it back: the dialog, and an action's words.

import { send, user } from "./api.js";
import { ask, changeButton, remark, signIn } from "./dialogs.js";
import { h, update } from "./dom.js";
import { age, estimate, few, number, plural, portName, rangeNote, sentence, words } from "./format.js";
import { badge, button, figure, link, muted, notice, section } from "./parts.js";

const VERBS = {
  isolate: {
    past: "Isolated",
    undo: "restore",
    text: "Takes the link out of service, until it is restored.",
  },
  restore: { past: "Restored", text: "Puts the link back into service." },
  drain: {
    past: "Drained",
    undo: "undrain",
    text: "Keeps new jobs off the host. Running jobs go on.",
  },
  undrain: { past: "Undrained", text: "Lets new jobs start on the host." },
};
const STYLES = {
  proposed: "info",
  pending: "warning",
  refused: "warning",
  failed: "critical",
  done: "info",
};
const GUARDS = { own_path: "Own path", manager: "Subnet manager" };
const NO_ANSWER = "It may still have been done: see the Actions view before you try again.";

export const actionTitle = ({ verb, target, state }) =>
  ({
    done: `${VERBS[verb].past} ${target}`,
    ended: `${target} is no longer ${VERBS[verb].past.toLowerCase()}`,
  })[state] ?? `${words(state)}: ${verb} ${target}`;

export const actionBadge = ({ state }) => badge(STYLES[state] ?? "unread", words(state));

export const actionName = ({ verb, target, state, ports }) => [
  state === "done" ? VERBS[verb].past : words(verb),
  " ",
  link(ports.length ? "link" : "node", target),
];

/** Says why an action is in its state. */
export function actionDetails(action) {
  const { reason, comment, forced, would_have_saved: saved } = action;
  return [
    action.state === "pending" && "The device has not confirmed it yet.",
    reason !== comment && sentence(reason),
    forced.length > 0 && `Forced past the guards on ${few(forced)}.`,
    action.state === "proposed" &&
      saved.expected > 0 &&
      `Doing it ${age(action.proposed_at)} ago would have saved ${estimate(saved)} GPU-hours.`,
  ].map((text) => text && h("div.muted", text));
}

/** Returns the button that approves a waiting action, or undoes one that is in effect. */
export function actionButton({ verb, target, state, in_effect: inEffect, actuator }) {
  const next = inEffect ? VERBS[verb].undo : verb;
  const style = state === "proposed" ? "primary" : "";
  return actuator && changeButton(words(next), () => act(next, target), style);
}

/** An incident's waiting actions, those in effect, and the commands that do the same by hand. */
export function actionsSection({ actions, commands = [], resolved_at: resolved }) {
  const item = (each) =>
    h(
      "li.action",
      { key: each.id },
      h("div", h("div.line", actionBadge(each), h("b", actionName(each))), actionDetails(each)),
      !actions.some(({ undoes }) => undoes === each.id) && actionButton(each),
    );
  const lines = (resolved ? [] : commands).map(({ verb, target, command, undo }) => [
    commandLine(`${words(verb)} ${target}`, command),
    commandLine("Undo", undo),
  ]);
  const unguarded = commands.some(({ command }) => !command.startsWith("fabwatch "));
  const label = unguarded ? "From a shell, without fabwatch's guards:" : "From a shell:";
  const byHand = lines.length > 0 && h("li", h("div.muted", label), h("div.commands", lines));
  return (
    (actions.length > 0 || byHand) &&
    section("Actions", h("ul.card.list", actions.map(item), byHand))
  );
}

function commandLine(label, text) {
  function copy({ target }) {
    getSelection().selectAllChildren(target.previousSibling);
    // Browsers offer `navigator.clipboard` only over HTTPS and on loopback.
    if (document.execCommand("copy")) target.textContent = "Copied";
  }
  return [muted(label), h("code", text), button("Copy", copy, "quiet")];
}

async function act(verb, target) {
  if (!user.name) return signIn(() => act(verb, target));
  const verdicts = h("div.answer", { "aria-live": "polite" }, muted("Asking the guards…"));
  const inputs = h("div.answer");

  function show(outcome) {
    const refusals = outcome.guards.filter((each) => !each.ok);
    const canForce =
      user.role === "admin" && refusals.length > 0 && refusals.every((each) => each.can_force);
    const force = h("input", { name: "force", type: "checkbox", required: true });
    const allowed = outcome.ok || canForce;
    update(verdicts, assessment(outcome, refusals));
    update(inputs, allowed && remark(), canForce && h("label.check", force, "Force it anyway"));
    confirm.hidden = !allowed;
    inputs.querySelector("input")?.focus();
    return outcome;
  }

  // A refusal is an answer too, and the guards run again at the confirmation.
  const request = (values) =>
    send("POST", "actions", { verb, target, ...values }).catch((error) => {
      if (error.answer?.guards) return error.answer;
      if (error.status === 0 && !values.dry_run) error.message += ` ${NO_ANSWER}`;
      throw error;
    });

  const confirm = ask({
    title: `${words(verb)} ${target}`,
    text: VERBS[verb].text,
    fields: [verdicts, inputs],
    verb: words(verb),
    done: `${VERBS[verb].past} ${target}.`,
    async submit({ force, ...values }) {
      const outcome = await request({ ...values, force: Boolean(force) });
      return outcome.ok ? outcome : void show(outcome);
    },
  });
  confirm.hidden = true;
  await request({ dry_run: true }).then(show, (error) =>
    update(verdicts, notice("critical", sentence(error.message))),
  );
}

function assessment(outcome, refusals) {
  const { error, ports, actuator, gpus_lost_without: without, gpus_lost_with: after } = outcome;
  const passes = outcome.guards.filter((each) => each.ok);
  const verdict = ({ name, reason }) => [h("b", `${GUARDS[name] ?? words(name)}: `), reason];
  const cost = (label, range) =>
    figure(label, number(range.expected), "GPUs", rangeNote(range));
  const ends = ports.map(portName).join(" ↔ ");
  const count = `${refusals.length ? "" : "All "}${plural(passes.length, "guard")} passed`;
  return [
    refusals.map((each) => notice("critical", verdict(each))),
    error && !refusals.length && notice("critical", sentence(error)),
    (without.high > 0 || after.high > 0) &&
      h("div.card.figures", cost("Lost without it", without), cost("Lost with it", after)),
    passes.length > 0 &&
      h(
        "details",
        h("summary", count),
        h("ul.muted.small", passes.map((each) => h("li", verdict(each)))),
      ),
    actuator && h("p.muted.small", `Through the actuator ${actuator}`, ends && `, on ${ends}`, "."),
  ];
}
