// <fw-chart>: one uPlot chart, which outlives updates of the view. A page's charts zoom together.

import uPlot from "./vendor/uPlot.esm.js";
import { ModelElement, h } from "./dom.js";
import { moment } from "./format.js";

const FONT = "11px Inter, system-ui, sans-serif";
const DAY = 86400;
const MIN_DRAG = 8;

const WHOLE_STEPS = [...Array(15).keys()].flatMap((n) => [1, 2, 5].map((x) => x * 10 ** n));

const charts = new Set();
let zoom = null;

export function setZoom(range) {
  zoom = range;
  document.body.classList.toggle("zoomed", Boolean(zoom));
  for (const chart of charts) chart.draw();
}

addEventListener("hashchange", () => setZoom(null));
addEventListener("themechange", () => charts.forEach((chart) => chart.draw()));

/**
 * Its model: {title, time, lines: [{label, values}], format, tick, span: [from, to], height,
 * log, bars, least, rules: [{label, value, colour}], marks: [{label, time}], forecast}.
 */
class Chart extends ModelElement {
  #plot;
  #shape;
  #resizes = new ResizeObserver(() => this.draw());

  connectedCallback() {
    charts.add(this);
    this.#resizes.observe(this);
  }

  disconnectedCallback() {
    charts.delete(this);
    this.#resizes.disconnect();
    this.#plot?.destroy();
    this.#plot = this.#shape = null;
  }

  draw() {
    if (!this.clientWidth) return;
    const { time, lines, height } = this.model;
    const data = [time, ...lines.map((line) => line.values)];
    const shape = JSON.stringify([
      document.documentElement.dataset.theme,
      height,
      lines.map((x) => x.label),
    ]);
    if (shape !== this.#shape) {
      this.#plot?.destroy();
      this.#shape = shape;
      this.#plot = new uPlot(this.#options(), data, this);
      this.#plot.over.addEventListener("dblclick", () => setZoom(null));
      selectByTouch(this.#plot);
      return;
    }
    if (this.#plot.width !== this.clientWidth)
      this.#plot.setSize({ width: this.clientWidth, height });
    this.#plot.setData(data);
  }

  #colour(name) {
    return getComputedStyle(this).getPropertyValue(`--${name}`).trim();
  }

  #options() {
    const { lines, height, log, bars } = this.model;
    const axis = { font: FONT, stroke: this.#colour("muted"), ticks: { show: false }, gap: 4 };
    const grid = { stroke: this.#colour("faint"), width: 1 };
    const latest = (plot, index) => plot.data[index].findLast((value) => value !== null);
    const series = lines.map(({ label }, index) => ({
      label,
      stroke: this.#colour(`end-${index}`),
      fill: bars ? this.#colour(`end-${index}`) : undefined,
      width: bars ? 0 : 1.75,
      dash: index && !bars ? [5, 3].map((x) => x * devicePixelRatio) : undefined,
      paths: bars ? uPlot.paths.bars({ size: [0.4, 6, 2], align: index ? 1 : -1 }) : undefined,
      points: { show: (plot) => !bars && plot.data[0].length < 3 },
      value: (plot, value, line, point) =>
        this.model.format(point === null ? latest(plot, line) : value),
    }));
    return {
      width: this.clientWidth,
      height,
      padding: [10, 12, 0, 0],
      scales: {
        x: { range: () => zoom ?? this.model.span },
        y: { distr: log ? 3 : 1, range: (_, low, high) => this.#range(low, high) },
      },
      axes: [
        {
          ...axis,
          size: 26,
          space: 80,
          grid: { show: false },
          values: (_, times, __, ___, step) => times.map((x) => timeTick(x, step)),
        },
        { ...axis, size: 50, grid, ...this.#yTicks() },
      ],
      series: [
        { label: "At", value: (_, at) => (at === null ? "latest" : moment(at, true)) },
        ...series,
      ],
      legend: {
        markers: {
          dash: (_, index) => (index > 1 && !bars ? "dashed" : "solid"),
          fill: () => null,
          width: 2,
        },
      },
      cursor: {
        y: false,
        sync: { key: "page" },
        drag: { setScale: false },
        bind: { dblclick: () => null },
      },
      hooks: { draw: [(plot) => this.#annotate(plot)], setSelect: [zoomToSelection] },
    };
  }

  #yTicks() {
    const values = (_, ticks) => ticks.map((x) => this.model.tick(x));
    if (!this.model.log)
      return {
        values,
        space: 28,
        incrs: this.model.bars ? WHOLE_STEPS : undefined,
      };
    const splits = (_, __, low, high) => {
      const [first, last] = [low, high].map((x) => Math.round(Math.log10(x)));
      const step = Math.ceil((last - first) / 5);
      return Array.from(
        { length: Math.floor((last - first) / step) + 1 },
        (_, x) => 10 ** (last - x * step),
      ).reverse();
    };
    return { values, splits, filter: (_, ticks) => ticks };
  }

  /** The value range includes the baseline and the limit, and is wide enough to flatten noise. */
  #range(low, high) {
    const { rules, log, least, centred } = this.model;
    const held = [low, high, ...rules.map((rule) => rule.value)].filter(Number.isFinite);
    if (!held.length) return log ? [1e-9, 1e-6] : [0, least];
    const [bottom, top] = [Math.min(...held), Math.max(...held)];
    if (log)
      return [10 ** Math.floor(Math.log10(bottom) - 0.01), 10 ** Math.ceil(Math.log10(top) + 0.01)];
    if (!centred) return [0, Math.max(top * 1.1, least)];
    const half = Math.max((top - bottom) * 0.6, least / 2);
    return [(top + bottom) / 2 - half, (top + bottom) / 2 + half];
  }

  #annotate(plot) {
    const { rules, marks, forecast } = this.model;
    const { ctx, bbox } = plot;
    const [rightEdge, bottomEdge] = [bbox.left + bbox.width, bbox.top + bbox.height];
    const [x, y] = ["x", "y"].map((scale) => (value) => plot.valToPos(value, scale, true));
    const px = devicePixelRatio;
    const stroke = (colour, dash, ...points) => {
      ctx.strokeStyle = ctx.fillStyle = this.#colour(colour);
      ctx.lineWidth = px;
      ctx.setLineDash(dash.map((length) => length * px));
      ctx.beginPath();
      for (const point of points) ctx.lineTo(...point);
      ctx.stroke();
    };
    const write = (text, left, top, align) => {
      ctx.textAlign = align;
      ctx.lineWidth = 3 * px;
      ctx.strokeStyle = this.#colour("surface");
      ctx.setLineDash([]);
      ctx.strokeText(text, left, top);
      ctx.fillText(text, left, top);
    };
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, 0, bbox.width, bottomEdge);
    ctx.clip();
    ctx.font = FONT.replace("11", 11 * px);
    ctx.textBaseline = "bottom";
    ctx.lineJoin = "round";
    for (const { label, time } of marks) {
      stroke("muted", [2, 3], [x(time), bbox.top], [x(time), bottomEdge]);
      const right = x(time) > bbox.left + bbox.width / 2;
      write(label, x(time) + (right ? -5 : 5) * px, bbox.top + 5 * px, right ? "right" : "left");
    }
    for (const { value, colour } of rules) {
      const dash = colour === "critical" ? [] : [2, 3];
      stroke(colour, dash, [bbox.left, y(value)], [rightEdge, y(value)]);
    }
    if (forecast) {
      const [from, limit] = [[x(forecast.time), y(forecast.value)], y(forecast.limit)];
      ctx.globalAlpha = 0.2;
      stroke("critical", [], from, [x(forecast.low), limit], [x(forecast.high), limit], from);
      ctx.fill();
      ctx.globalAlpha = 1;
      stroke("critical", [4, 3], from, [x(forecast.expected), limit]);
      write(forecast.label, Math.min(x(forecast.high), rightEdge), limit - 4 * px, "right");
    }
    ctx.restore();
  }
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  const range = [plot.posToVal(left, "x"), plot.posToVal(left + width, "x")];
  plot.setSelect({ left: 0, width: 0 }, false);
  // Deferred, since every chart reads its own copy of the selection against the scale as it is now.
  if (width >= MIN_DRAG && range[1] - range[0] >= 10) setTimeout(() => setZoom(range));
}

/** uPlot follows only a mouse. A finger that moves up or down still scrolls the page. */
function selectByTouch(plot) {
  const { over } = plot;
  const x = ({ clientX }) =>
    Math.min(Math.max(clientX - over.getBoundingClientRect().left, 0), over.clientWidth);
  let start;
  const select = (to, isDone = false) => {
    const [left, width] = [Math.min(start, to), Math.abs(to - start)];
    plot.setSelect({ left, width, top: 0, height: over.clientHeight }, isDone);
  };
  const handlers = {
    pointerdown: (event) => (start = x(event)),
    pointermove: (event) => select(x(event)),
    pointerup: (event) => select(x(event), true),
    pointercancel: () => select(start),
  };
  for (const [type, handle] of Object.entries(handlers))
    over.addEventListener(type, (event) => event.pointerType === "touch" && handle(event));
}

function timeTick(time, step) {
  const date = new Date(time * 1000);
  const midnight = !(date.getHours() || date.getMinutes() || date.getSeconds());
  if (step >= DAY || midnight)
    return date.toLocaleDateString("en-GB", { day: "numeric", month: "short" });
  return date.toLocaleTimeString("en-GB", { timeStyle: step < 60 ? "medium" : "short" });
}

customElements.define("fw-chart", Chart);

export function chart(model) {
  // Inside the plot, a baseline's label would lie on the very line that it describes.
  const rule = ({ label, colour }) =>
    h(`span.rule.${colour === "critical" ? "" : "dotted"}`, { style: `color: var(--${colour})` }, label);
  const rules = h("span.rules", model.rules.map(rule));
  const caption = h("figcaption", h("b", model.title), h("span.muted", model.note), rules);
  const properties = { key: model.title, "aria-label": model.title };
  return h("figure.card", properties, caption, h("fw-chart", { model }));
}
