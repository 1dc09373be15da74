// Downloads of the stored data, as Parquet tables.

import { query, token } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { choices, table } from "../parts.js";
import { questionHeading } from "../questions.js";

const TABLES = [
  ["incidents", "Each incident, with its cost and its repair"],
  ["events", "The event log: what happened to incidents and to the fabric, and who did what"],
  ["links", "Each link's hardware, and the hours for which it was watched"],
  ["jobs", "Each run of a job, with its verdict and what it lost"],
];
const PERIODS = [
  ["7d", "Week"],
  ["91d", "Quarter"],
  ["", "Everything"],
];

export const title = () => "Export";
export const noRefresh = true;
export const load = () => ({});

export function render(_, { since = "" }) {
  const file = ([name]) => {
    const download = `${name}.parquet`;
    const href = `api/v1/export/${download}${query({ since })}`;
    return [h("a", { href, download, onclick }, download), h("div.muted.small", { role: "status" })];
  };
  const columns = [
    ["File", file, "tight"],
    ["Holds", ([, text]) => text, "main"],
  ];
  const about = "Flat tables for pandas or DuckDB. The command fabwatch export writes all four.";
  return [questionHeading("export", about, choices("Period", "since", since, PERIODS)), table(columns, TABLES)];
}

/** A plain link would send no token, and would not show why it failed. */
async function onclick(event) {
  event.preventDefault();
  const { href, download, nextSibling: status } = event.currentTarget;
  status.textContent = "Preparing…";
  try {
    const reply = await fetch(href, { headers: token.get() ? { Authorization: `Bearer ${token.get()}` } : {} });
    if (!reply.ok) throw new Error((await reply.json()).error);
    const saved = URL.createObjectURL(await reply.blob());
    h("a", { href: saved, download }).click();
    URL.revokeObjectURL(saved);
    status.textContent = "";
  } catch (error) {
    status.textContent = sentence(`it was not saved: ${error.message}`);
  }
}
