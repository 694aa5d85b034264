// Charts of curves. Legends and tips are the page's own elements, so names never reach plotly.

const DASHES = [[], [5, 3], [2, 2], [9, 3, 2, 3], [14, 4]];
const PATTERNS = ["/", "", "\\", ".", "|", "", "-", "x"];
const ODD = [
  { sign: "✕", symbol: "x-thin", y: 0.95, name: "NaN", is: Number.isNaN },
  { sign: "▲", symbol: "triangle-up", y: 0.85, name: "∞", is: (value) => value === Infinity },
  { sign: "▼", symbol: "triangle-down", y: 0.07, name: "-∞", is: (value) => value === -Infinity },
];
const MARGIN = { l: 54, r: 12, t: 18, b: 24 };

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const finiteOrNull = (value) => (Number.isFinite(value) ? value : null);

// What every figure over the step axis shares: its range, the findings' marks, and zooming.
class Figure {
  constructor(block, content, page) {
    Object.assign(this, { block, content, page, margin: { ...MARGIN } });
    this.plot = block.querySelector(".plot");
    this.legend = block.querySelector(".legend");
    this.window = block.dataset.window?.split(" ").map(Number);
    this.cursor = Object.assign(element("div", "cursor"), { hidden: true });
    this.tip = Object.assign(element("div", "tip"), { hidden: true });
    this.plot.addEventListener("pointermove", (event) => this.point(event));
    this.plot.addEventListener("pointerdown", (event) => this.point(event));
    this.plot.addEventListener("pointerleave", () => page.pointAt(null));
  }

  get range() {
    const [from, to] = this.window ?? this.page.range;
    const room = Math.max((to - from) * 0.012, to - from < 1 ? 0.5 : 0);
    return [from - room, to + room];
  }

  get innerWidth() {
    return this.plot.clientWidth - this.margin.l - this.margin.r;
  }

  // The positions of the steps in view, with a neighbour on each side for the line to run to.
  inView(steps, neighbours = 1) {
    const [from, to] = this.range;
    return [Math.max(search(steps, from) - neighbours, 0), search(steps, to) + neighbours];
  }

  async render(traces, own) {
    const [from, to] = this.range;
    const marks = own.xaxis?.type ? [] : this.page.marks.filter(({ at }) => from <= at && at <= to);
    // Findings that are too close for a label each share one.
    const labels = [];
    for (const { at, number } of [...marks].sort((a, b) => a.at - b.at)) {
      if ((at - labels.at(-1)?.at) / (to - from) < 16 / this.innerWidth) labels.at(-1).text += `, ${number}`;
      else labels.push({ at, text: `${number}` });
    }
    const axis = { gridcolor: colour("grid"), zeroline: false, automargin: false };
    const axisName = {
      text: this.page.axis.split(" ").at(-1), showarrow: false, xref: "paper", x: 0, xanchor: "right", xshift: -12,
      yref: "paper", y: 0, yanchor: "top", yshift: -4,
    };
    const layout = {
      width: this.plot.clientWidth,
      height: this.plot.clientHeight,
      margin: this.margin,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") },
      showlegend: false,
      hovermode: false,
      // On a touch screen, a drag has to scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches || this.window ? false : "zoom",
      xaxis: {
        ...axis, showgrid: false, showline: true, linecolor: colour("line"), ticks: "outside", ticklen: 4,
        tickcolor: colour("line"), tickangle: 0, nticks: Math.max(Math.round(this.innerWidth / 80), 3),
        ...(own.xaxis?.type ? own.xaxis : { range: [from, to], tickformat: ",d", ...(to - from < 12 && { dtick: 1 }) }),
      },
      yaxis: { ...axis, fixedrange: true, nticks: 5, ticklabelstandoff: 5, ...own.yaxis },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      shapes: marks.map(({ at }) => ({
        type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1,
        line: { color: colour("bad"), width: 1, dash: "3px,3px" },
      })),
      annotations: labels.map(({ at, text }) => ({
        x: at, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, text: `<b>${text}</b>`, width: 6 + 6 * text.length,
        borderpad: 0, bgcolor: colour("bad"), font: { color: colour("on-sign"), size: 10 },
      })).concat(own.xaxis ? [] : axisName),
    };
    const config = { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false };
    await Plotly.react(this.plot, traces, layout, config);
    if (this.cursor.parentNode) return;
    this.plot.append(this.cursor, this.tip);
    this.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) this.page.zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    });
    this.plot.on("plotly_doubleclick", () => this.page.zoom(null));
  }

  point(event) {
    const box = this.plot.getBoundingClientRect();
    const [x, [from, to]] = [event.clientX - box.left, this.range];
    const share = (x - this.margin.l) / this.innerWidth;
    const step = share < 0 || share > 1 ? null : from + share * (to - from);
    const lines = step === null ? [] : this.describe(step, event.clientY - box.top);
    this.page.pointAt(lines.length ? step : null);
    this.tip.textContent = lines.join("\n");
    this.tip.hidden = !lines.length;
    const sides = share < 0.5 ? [`${x + 12}px`, "auto"] : ["auto", `${box.width - x + 12}px`];
    [this.tip.style.left, this.tip.style.right] = sides;
  }

  showCursor(step) {
    const [from, to] = this.range;
    this.tip.hidden = true;
    this.cursor.hidden = step === null || step < from || step > to;
    this.cursor.style.left = `${this.margin.l + ((step - from) / (to - from)) * this.innerWidth}px`;
  }

  addToLegend(text, key = null, className = "") {
    const entry = element("span", className, text);
    if (key) entry.prepend(key);
    this.legend.append(entry);
  }

  // Marks, along the top or the bottom, for the steps whose value no axis can show.
  oddTrace(odd, steps, label = odd.name) {
    const [from, to] = this.range;
    const gap = ((to - from) / this.innerWidth) * 14;
    const x = [];
    for (const step of steps) {
      if (from <= step && step <= to && !(step - x.at(-1) < gap)) x.push(step);
    }
    if (!x.length) return [];
    const when = steps.length > 1 ? "first at step" : "at step";
    this.addToLegend(`${odd.sign} ${label} ${when} ${shown(steps[0], "count")}`, null, "odd");
    const marker = { symbol: odd.symbol, size: 7, color: colour("bad"), line: { color: colour("bad"), width: 1.5 } };
    return [{ meta: odd.name, x, y: x.map(() => odd.y), yaxis: "y2", mode: "markers", marker }];
  }
}

class Lines extends Figure {
  constructor(...given) {
    super(...given);
    const { curves, unit, title, form } = this.content;
    const [low, high] = extremes(curves.map((curve) => curve.values));
    if (form === "lines" && low >= 0 && high > 0 && !["percent", "share"].includes(unit)) {
      this.logarithmic = low > 0 && high / low > (unit === "seconds" ? 30 : 300);
      this.scale = addTool(this.block, "log", "Logarithmic scale", () => {
        this.logarithmic = !this.logarithmic;
        this.draw();
      });
    }
    addCsv(this.block, title, () => [
      ["curve", form === "histogram" ? unit : this.page.axis, "value"],
      ...curves.flatMap(({ name, steps, values }) => Array.from(steps, (step, i) => [name, step, values[i]])),
    ]);
  }

  draw() {
    const { curves } = this.content;
    this.legend.replaceChildren();
    this.scale?.setAttribute("aria-pressed", this.logarithmic);
    const traces = curves.map(({ name, steps, values }, number) => {
      const view = this.inView(steps);
      const y = Array.from(values.subarray(...view), finiteOrNull);
      const dash = DASHES[number].map((length) => `${length}px`).join() || "solid";
      const line = { color: colour(`curve-${number}`), width: y.length > 600 ? 1 : 1.6, dash };
      if (curves.length > 1 || !PLAIN_NAMES.includes(name)) this.addToLegend(name, stroke(line.color, DASHES[number]));
      // A value between two gaps makes no line.
      const size = y.map((_, i) => (y.length <= 40 || ((y[i - 1] ?? y[i + 1] ?? null) === null) ? 5 : 0));
      const dots = size.some((own, i) => own && y[i] !== null);
      const marker = { size, symbol: number, opacity: 1, line: { width: 0 } };
      return { x: Array.from(steps.subarray(...view)), y, line, ...(dots ? { mode: "lines+markers", marker } : { mode: "lines" }) };
    });
    const stepsOf = (odd) => curves.flatMap(({ steps, values }) => [...steps.filter((_, i) => odd.is(values[i]))]);
    const leavesRoom = curves.some(({ steps, values }) => !values.subarray(...this.inView(steps, 0)).every(Number.isFinite));
    const yaxis = this.valueAxis(leavesRoom);
    const marks = ODD.map((odd) => [odd, stepsOf(odd).sort((a, b) => a - b)])
      .filter(([, steps]) => steps.length)
      .sort(([, a], [, b]) => a[0] - b[0])
      .flatMap(([odd, steps]) => this.oddTrace(odd, steps));
    return this.render([...traces, ...marks], { yaxis });
  }

  // Fitted to the values in view, so that zooming past a spike shows what it had flattened.
  valueAxis(leavesRoom) {
    const { curves, unit } = this.content;
    if (unit === "percent") return linearAxis([-3, 104], unit, 3);
    if (unit === "share") return linearAxis([-0.03, 1.04], unit, 3);
    const keep = (value) => Number.isFinite(value) && (value > 0 || !this.logarithmic);
    const within = (neighbours) => extremes(curves.map((c) => c.values.subarray(...this.inView(c.steps, neighbours))), keep);
    let [low, high] = [within(0), within(1), [1, 1]].find(([least, most]) => least <= most);
    const ceiling = ceilingOf(curves.map((c) => c.values.subarray(...this.inView(c.steps, 0))));
    if (this.logarithmic && high > ceiling) {
      this.addToLegend(`↑ off the chart, to ${shown(high, unit)}`);
      high = ceiling;
    }
    if (this.logarithmic) [low, high] = [Math.log10(low), Math.log10(high)];
    else if (low > 0 && (unit === "seconds" || low === high || low < high / 3)) low = 0;
    const room = (high - low || 1) * 0.08;
    const range = [low - (low || this.logarithmic ? room : room / 3), high + room * (leavesRoom ? 3.5 : 1)];
    if (!this.logarithmic) return linearAxis(range, unit);
    const ticks = logTicks(range, unit);
    return { ...(ticks.tickvals ? ticks : linearAxis(range.map((power) => 10 ** power), unit)), type: "log", range };
  }

  describe(step) {
    const points = this.content.curves.map(({ name, steps, values }) => {
      const i = nearest(steps, step);
      return { name, step: Math.round(steps[i]), value: values[i] };
    });
    const [{ step: at }] = [...points].sort((a, b) => Math.abs(a.step - step) - Math.abs(b.step - step));
    const elsewhere = (own) => (own === at ? "" : ` (at ${shown(own, "count")})`);
    const lines = points.map((p) => `${p.name}: ${shown(p.value, this.content.unit)}${elsewhere(p.step)}`);
    return [`${this.page.axis} ${shown(at, "count")}`, ...lines];
  }
}

// A lone curve with one of these names is explained by its chart's title.
const PLAIN_NAMES = ["training", "learning rate", "all gradients", "step", "share"];

// A piece of a line for a legend.
function stroke(color, dashes = []) {
  let end = 0;
  const stops = dashes.map((length, i) => `${i % 2 ? "transparent" : color} ${end}px ${(end += length)}px`);
  const key = element("i", "stroke");
  key.style.background = stops.length ? `repeating-linear-gradient(90deg, ${stops})` : color;
  return key;
}

function linearAxis([low, high], unit, most = 5.8) {
  const decade = 10 ** Math.floor(Math.log10((high - low) / 5));
  const stride = decade * ([1, 2, 5].find((factor) => (high - low) / (factor * decade) <= most) ?? 10);
  const tickvals = [0, 1, 2, 3, 4, 5].map((i) => (Math.ceil(low / stride) + i) * stride).filter((value) => value <= high);
  return { type: "linear", range: [low, high], tickvals, ticktext: tickvals.map((value) => shown(value, unit)) };
}

function logTicks([low, high], unit, most = 5) {
  const stride = Math.ceil((high - low) / most);
  const factors = high - low > 2 ? [1] : high - low > 0.8 ? [1, 2, 5] : [];
  const tickvals = [];
  for (let power = Math.floor(low / stride) * stride; power <= high; power += stride) {
    tickvals.push(...factors.map((factor) => factor * 10 ** power));
  }
  return tickvals.length ? { tickvals, ticktext: tickvals.map((value) => shown(value, unit)) } : {};
}

class Stack extends Lines {
  draw() {
    const { curves } = this.content;
    this.legend.replaceChildren();
    const view = this.inView(curves[0].steps);
    const steps = Array.from(curves[0].steps.subarray(...view));
    const traces = curves.map(({ name, values }) => {
      const number = this.page.phases.indexOf(name);
      this.addToLegend(name, element("i", `swatch phase-${number}`));
      const [y, fill] = [Array.from(values.subarray(...view)), colour(`phase-${number}`)];
      return {
        x: [...steps, steps.at(-1) + (steps.at(-1) - steps.at(-2) || 1)].map((step) => step - 0.5), y: [...y, y.at(-1)],
        mode: "lines", stackgroup: "step", line: { width: 0, shape: "hv" }, fillcolor: fill,
        fillpattern: { shape: PATTERNS[number], bgcolor: fill, fgcolor: "#000", fgopacity: 0.22, size: 6, solidity: 0.2 },
      };
    });
    // First steps that compile would flatten all the others.
    const sums = steps.map((_, i) => traces.reduce((sum, trace) => sum + trace.y[i], 0));
    const [[, highest], [, later]] = [extremes([sums]), extremes([sums.slice(3)])];
    const top = view[0] === 0 && sums.length > 12 && highest > 2 * later ? 1.2 * later : highest;
    if (top < highest) this.addToLegend(`(the first reach ${shown(highest, "seconds")})`);
    return this.render(traces, { yaxis: linearAxis([0, top * 1.05], "seconds") });
  }

  describe(step) {
    const [first, ...lines] = super.describe(step);
    return [first, ...lines.reverse()];
  }
}

class Histogram extends Lines {
  draw() {
    const [{ steps, values }] = this.content.curves;
    const x = Array.from(steps, Math.log10);
    const ticks = logTicks([x[0], x.at(-1)], "seconds", 8);
    const tickvals = ticks.tickvals?.map(Math.log10) ?? [x[0], x[x.length >> 1], x.at(-1)];
    const ticktext = tickvals.map((power) => shown(10 ** power, "seconds"));
    const bars = { type: "bar", x, y: Array.from(values), marker: { color: colour("curve-0"), line: { width: 0 } } };
    return this.render([bars], { xaxis: { type: "linear", fixedrange: true, tickvals, ticktext }, yaxis: { tickformat: "," } });
  }

  point() {}

  showCursor() {}
}
