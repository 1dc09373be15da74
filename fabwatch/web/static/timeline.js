// An incident's timeline from the event log, and the notes that people have left on it.

import { h } from "./dom.js";
import { few, kindName, plural, words } from "./format.js";
import { incidentLink, muted, notice, section, time } from "./parts.js";

const MAX_LATEST = 30;

// The text of these entries is a person's comment. In the others, fabwatch wrote it.
const BY_PEOPLE = new Set(["acknowledged", "repaired", "silence_added", "silence_ended"]);

// The text of these entries describes the fault that has ended.
const ENDINGS = new Set(["cleared", "resolved", "repair_held"]);

// Any other type is shown by its name.
const TITLES = {
  began: () => "Began, by estimate",
  opened: () => "Raised",
  escalated: ({ before, after }) => `Escalated from ${before.severity} to ${after.severity}`,
  kind_changed: ({ before, after }) => `${kindName(before.kind)} became ${kindName(after.kind)}`,
  cleared: () => "The fault stopped",
  recurred: () => "The fault came back",
  unverified: () => "Cannot tell whether it has recovered",
  merged: ({ after: { merged_into: whole, absorbed } }) => [
    whole ? "Merged into " : "Took in ",
    incidentLink(whole ?? absorbed),
  ],
  repaired: () => "Marked repaired",
  silence_added: ({ after }) => ["Silenced until ", time(after.ends)],
};

const title = (entry) => [
  TITLES[entry.type]?.(entry) ?? words(entry.type),
  entry.by && ` by ${entry.by}`,
];

/** People's comments, the latest first. They stand above the advice, which they may overrule. */
export function notesSection({ id, timeline, acknowledged, repair }) {
  const notes = (timeline ?? []).filter((each) => BY_PEOPLE.has(each.type) && each.text);
  // While the disk is full, the log lacks the latest comments.
  for (const [type, remark] of Object.entries({ acknowledged, repaired: repair })) {
    if (remark?.comment && !notes.some((each) => each.text === remark.comment))
      notes.push({ type, time: remark.at, by: remark.by, text: remark.comment, incident: id });
  }
  const item = (each) =>
    h(
      "li",
      h("b", each.text),
      h(
        "div.muted.small",
        [time(each.time), " · ", title(each)],
        each.incident !== id && [" on ", incidentLink(each.incident)],
      ),
    );
  return notes.length > 0 && section("Notes", h("ul.card.list", notes.reverse().map(item)));
}

export function timelineSection({ began_at: began, timeline }) {
  const entries = [{ time: began, type: "began" }, ...(timeline ?? [])];
  const list = (some) => h("ol.card.list", some.map(row));
  const earlier = entries.slice(0, -MAX_LATEST);
  const summary = h("summary", plural(earlier.length, "earlier entry", "earlier entries"));
  return section("Timeline", [
    !timeline && notice("warning", "The event log cannot be read, so earlier notes may be missing."),
    earlier.length > 0 && h("details", summary, list(earlier)),
    list(entries.slice(-MAX_LATEST)),
  ]);
}

function row(entry) {
  const { covers, left_open: open, reason, skipped } = entry.after ?? {};
  const prefix = ENDINGS.has(entry.type) ? "It was: " : "";
  const details = [
    entry.text && (BY_PEOPLE.has(entry.type) ? `“${entry.text}”` : prefix + entry.text),
    covers?.length > 0 && `The repair covers ${few(covers)}.`,
    open?.length > 0 && `Still faulty: ${few(open)}.`,
    reason && `It was not seen to recover: ${reason}.`,
    skipped && `Not listed: ${plural(skipped, "earlier change")}.`,
  ];
  return h(
    "li",
    h("div", muted(time(entry.time), " "), title(entry)),
    details.map((text) => text && h("div.muted", text)),
  );
}
