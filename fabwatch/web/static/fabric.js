// <fw-map>: the fabric's tiers as cells, with lines drawn over them.

import { ModelElement, h, update } from "./dom.js";
import { clock, number, percent, ratio } from "./format.js";
import { address } from "./parts.js";

const NAMED_UP_TO = 130; // Cells in a tier. Beyond that they are squares, named on hover or focus.
const NAMED_ON_A_PHONE = 24;
const CALLOUTS = 8;

const HEALTH = {
  ok: ["", "No fault"],
  info: ["i", "Info"],
  down: ["↓", "A link is down or not active"],
  affected: ["≈", "Hit by a fault elsewhere"],
  warning: ["!", "Warning"],
  critical: ["×", "Critical"],
  ignored: ["–", "Has ignored links"],
  partly: ["~", "Partly read"],
  unread: ["?", "Not being read"],
};

// The steps of each scale. A cell shows its step by the height of its fill, and by its shade.
export const MEASURES = {
  load: {
    name: "Load",
    about: "The busiest port's share of its line rate",
    steps: [0.25, 0.5, 0.75, 0.9],
    format: percent,
  },
  stall: {
    name: "Stall",
    about: "The worst port's share of time unable to send",
    steps: [0.02, 0.05, 0.1, 0.25],
    format: percent,
  },
  raw_ber: {
    name: "BER",
    about: "The worst port's raw bit error ratio",
    steps: [1e-8, 1e-7, 1e-6, 1e-5],
    format: (x) => ratio(x, 0),
  },
};

function look(cell, by) {
  const measure = MEASURES[by];
  const health = cell.health === "ok" && clock.outdated ? "unread" : cell.health;
  if (!measure) return { style: health, glyph: HEALTH[health][0], text: HEALTH[health][1] };
  if (cell[by] === null) return { style: "unread", glyph: "?", text: `${measure.name} unknown` };
  const step = measure.steps.filter((edge) => cell[by] >= edge).length;
  return {
    style: `step.step-${step}`,
    glyph: "",
    text: `${measure.name} ${(by === "raw_ber" ? ratio : measure.format)(cell[by])}`,
  };
}

export function legend(by) {
  const key = (style, glyph, text) =>
    h("span.key", h(`span.cell.${style}`, { "aria-hidden": "true" }, glyph), text);
  const healthKey = ([state, [glyph, text]]) => key(state, glyph, text);
  if (!MEASURES[by]) return h("div.legend", Object.entries(HEALTH).map(healthKey));
  const { steps, format, about } = MEASURES[by];
  const texts = [`under ${format(steps[0])}`, ...steps.map((edge) => `from ${format(edge)}`)];
  return h(
    "div.legend",
    h("span", `${about}:`),
    texts.map((text, step) => key(`step.step-${step}`, "", text)),
    key("unread", "?", "unknown"),
  );
}

/** Returns a node's health as a named cell outside the map, which is a link to `href`. */
export function chip(node, href) {
  const { style, glyph, text } = look(node);
  return h(`a.cell.${style}`, { href, title: text, key: node.label }, h("b", glyph), h("span", node.label));
}

/**
 * Its model: {tiers, lines, by, href(cell), dim, chosen: {name, cell}, narrowed}. With `dim`, cells
 * with no line fade.
 */
class FabricMap extends ModelElement {
  #grid = h("div.tiers");
  #wires = h("svg.wires", { "aria-hidden": "true" });
  #callouts = h("div", { "aria-hidden": "true" });
  #tip = h("div.tip", { hidden: true });
  #stops = {}; // By tier: the one cell that Tab stops at. The arrow keys reach the others.
  #resizes = new ResizeObserver(() => requestAnimationFrame(() => this.draw()));

  connectedCallback() {
    this.replaceChildren(this.#grid, this.#wires, this.#callouts, this.#tip);
    // Not `over`, which also fires when the keyboard scrolls the map under a resting pointer.
    this.#grid.onpointermove = (event) => this.#point(event.target.closest(".cell"));
    this.#grid.onpointerleave = () => this.#point(null);
    this.addEventListener("focusin", ({ target }) => target.dataset.id && this.#enter(target));
    this.addEventListener("focusout", () => this.#point(null));
    this.#grid.onkeydown = (event) => this.#move(event);
    this.draw();
    this.#resizes.observe(this);
  }

  disconnectedCallback() {
    this.#resizes.disconnect();
  }

  draw() {
    const { tiers, lines } = this.model;
    const joined = new Set(lines.flatMap((line) => [line.from, line.to]));
    const rows = tiers.map((tier) => this.#tier(tier, joined));
    update(this.#grid, rows);
    this.#connect();
  }

  #tier({ name, nodes, cells }, joined) {
    const { by, href, dim, chosen, narrowed, tiers } = this.model;
    const tight = this.clientWidth < 640 && tiers.length > 1 && !narrowed;
    const named = cells.length <= (tight ? NAMED_ON_A_PHONE : NAMED_UP_TO);
    const stop = cells.some((cell) => cell.id === this.#stops[name])
      ? this.#stops[name]
      : cells[0].id;
    const ends = this.#faultEnds;
    const blocks = new Map(cells.map((cell) => [cell.block, []]));
    for (const cell of cells) {
      const { style, glyph, text } = look(cell, by);
      const properties = {
        href: href(cell),
        "data-id": cell.id,
        "data-name": cell.label,
        "aria-label": `${cell.label}: ${text}`,
        "aria-current": cell.id === chosen?.cell && "true",
        "data-reveal": dim && (chosen ? cell.id === chosen.cell : ends.has(cell.id)),
        tabindex: cell.id === stop ? 0 : -1,
      };
      const faded = dim && !joined.has(cell.id) ? ".faded" : "";
      const content = [glyph && h("b", glyph), named && h("span", cell.label)];
      blocks.get(cell.block).push(h(`a.cell.${style}${faded}`, properties, content));
    }
    const longest = Math.max(...cells.map((cell) => cell.label.length));
    const each =
      nodes > cells.length ? `, ${number(Math.ceil(nodes / cells.length))} to a cell` : "";
    const racks = new Set(cells.filter((cell) => cell.is_rack).map((cell) => cell.block));
    const caption = (rack) =>
      racks.has(rack)
        ? h("a.caption", { href: address("map", undefined, { rack }), tabindex: -1 }, rack)
        : h("div.caption", rack);
    const block = ([name, members]) => h("div.block", name && caption(name), h("div.cells", members));
    return h(
      `div.tier.${named ? "named" : "dense"}`,
      {
        key: name,
        role: "group",
        "aria-label": name,
        style: `--letters: ${Math.min(longest, 24)}`,
      },
      h("h3", name, h("span.muted", ` ${number(nodes)}${each}`)),
      h("div.blocks", [...blocks].map(block)),
    );
  }

  get #faultEnds() {
    const faults = this.model.lines.filter((line) => !["link", "stalled"].includes(line.kind));
    return new Set(faults.flatMap((line) => [line.from, line.to]));
  }

  #box(element) {
    const [own, box] = [this.getBoundingClientRect(), element.getBoundingClientRect()];
    return {
      x: box.left - own.left + box.width / 2,
      top: box.top - own.top,
      bottom: box.bottom - own.top,
    };
  }

  #connect() {
    const cells = new Map(
      [...this.#grid.querySelectorAll(".cell")].map((x) => [Number(x.dataset.id), x]),
    );
    const { lines, chosen } = this.model;
    const between = lines.filter((line) => line.from !== line.to).reverse();
    const paths = between.map((x) => this.#wire(x.kind, cells.get(x.from), cells.get(x.to)));
    const squares = [...this.#faultEnds].filter((id) => cells.get(id).closest(".dense"));
    const names = new Map(
      (squares.length <= CALLOUTS ? squares : []).map((id) => [id, cells.get(id).dataset.name]),
    );
    if (cells.has(chosen?.cell)) names.set(chosen.cell, `${chosen.name}: choose again to open`);
    const labels = [...names].map(([id, name]) => {
      const { x, bottom } = this.#box(cells.get(id));
      const style = `left: ${this.#within(x, name.length * 3 + 5)}px; top: ${bottom + 3}px`;
      return h("span.callout", { style }, name);
    });
    update(this.#wires, paths);
    update(this.#callouts, labels);
  }

  /** Draws a curve between the facing edges of two cells, or over their tops if they are level. */
  #wire(kind, ...cells) {
    const [a, b] = cells.map((cell) => this.#box(cell));
    const level = Math.abs(a.top - b.top) < 2;
    const from = level || a.top > b.top ? a.top : a.bottom;
    const to = level || a.top < b.top ? b.top : b.bottom;
    const bend = level ? from - 28 : (from + to) / 2;
    const back = to > bend ? -6 : 6;
    return [
      h(`path.${kind}`, { d: `M${a.x} ${from}C${a.x} ${bend} ${b.x} ${bend} ${b.x} ${to}` }),
      kind === "stalled" && h("path.head", { d: `M${b.x} ${to}l-3 ${back}h6z` }),
    ];
  }

  #within(x, margin) {
    return Math.min(Math.max(x, margin), this.clientWidth - margin);
  }

  #point(cell) {
    this.#tip.hidden = !cell;
    if (!cell) return;
    const { x, top } = this.#box(cell);
    this.#tip.textContent = cell.getAttribute("aria-label");
    this.#tip.style.cssText = `left: ${this.#within(x, this.#tip.offsetWidth / 2)}px; top: ${top - 6}px`;
  }

  #move(event) {
    const cells = [...this.#grid.querySelectorAll(".cell")];
    let next = cells[cells.indexOf(event.target) + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
    const way = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (way) {
      const from = this.#box(event.target);
      const distance = (box) =>
        (box.top - from.top) * way > 2
          ? Math.abs(box.top - from.top) * 4 + Math.abs(box.x - from.x)
          : Infinity;
      const distances = cells.map((cell) => distance(this.#box(cell)));
      next = Math.min(...distances) < Infinity && cells[distances.indexOf(Math.min(...distances))];
    }
    if (!next) return;
    event.preventDefault();
    next.focus();
  }

  #enter(cell) {
    const tier = cell.closest(".tier");
    tier.querySelector('[tabindex="0"]').tabIndex = -1;
    cell.tabIndex = 0;
    this.#stops[tier.key] = Number(cell.dataset.id);
    this.#point(cell);
  }
}

customElements.define("fw-map", FabricMap);
