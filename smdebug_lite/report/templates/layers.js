// The heat map of layers by step, and the distributions of saved tensors.

// Beyond this, neighbouring layers share a row, which shows their largest value.
const MAX_ROWS = 120;
// Viridis: it grows lighter all the way, so it reads in grey too.
const RAMP = ["#440154", "#414487", "#2a788e", "#22a884", "#7ad151", "#fde725"];

function matcher(filter) {
  const text = filter.trim().toLowerCase();
  let pattern = null;
  try {
    pattern = new RegExp(filter.trim(), "i");
  } catch {
    // Half a pattern is still text.
  }
  return (name) => name.toLowerCase().includes(text) || Boolean(pattern?.test(name));
}

function shortened(name, length) {
  return name.length > length ? `…${name.slice(1 - length)}` : name;
}

class HeatMaps extends Figure {
  constructor(...given) {
    super(...given);
    [this.choice, this.filter, this.relative] = this.block.querySelectorAll("select, input");
    this.block.addEventListener("input", () => this.draw());
    this.margin.t = 16;
    addCsv(this.block, "layers", () => [
      ["layer", ...Array.from(this.map.steps, (step) => `${this.page.axis} ${step}`)],
      ...this.chosen().map(({ name, cells }) => [name, ...Array.from(cells, (cell) => (Number.isNaN(cell) ? "" : cell))]),
    ]);
  }

  get map() {
    return this.content.maps[this.choice.selectedIndex];
  }

  get isRelative() {
    return this.relative.checked && this.map.unit !== "share";
  }

  chosen() {
    const { layers, steps, cells } = this.map;
    const wanted = matcher(this.filter.value);
    const rows = layers.map((name, i) => ({ name, cells: cells.subarray(i * steps.length, (i + 1) * steps.length) }));
    return rows.filter(({ name }) => wanted(name));
  }

  // Each cell of a row on the screen, with the layer that it comes from.
  pooled(layers) {
    const usual = layers.map(({ cells }) => {
      const sorted = this.isRelative ? cells.filter((cell) => cell > 0 && cell < Infinity).sort() : [];
      return sorted[sorted.length >> 1] ?? 1;
    });
    const size = Math.ceil(layers.length / MAX_ROWS);
    const rows = [];
    layers.forEach(({ name, cells }, i) => {
      if (i % size === 0) rows.push({ name, values: Array(cells.length).fill(NaN), owners: [] });
      const row = rows.at(-1);
      cells.forEach((cell, column) => {
        if (Number.isNaN(cell) || row.values[column] >= cell / usual[i]) return;
        [row.values[column], row.owners[column]] = [cell / usual[i], name];
      });
    });
    return rows;
  }

  draw() {
    const { steps, layers, unit, note } = this.map;
    const chosen = this.chosen();
    const rows = (this.rows = this.pooled(chosen));
    const last = Math.max(this.page.extent[1], steps.at(-1));
    const width = Math.min(steps.at(-1) - steps.at(-2) || 1, Math.max(last - steps.at(-1), 1));
    const edges = (this.edges = [...steps, steps.at(-1) + width].map((step) => step - 0.5));
    const view = this.inView(steps);
    const lists = rows.map((row) => row.values.slice(...view));
    const logarithmic = unit !== "share" && extremes(lists)[0] >= 0 && extremes(lists)[1] > 0;
    const scaled = logarithmic ? Math.log10 : (value) => value;
    let [low, high] = unit === "share" ? [0, 1] : extremes(lists, (value) => Number.isFinite(scaled(value)));
    if (!(low < high)) [low, high] = low === high && low ? [low - Math.abs(low) / 2, high + Math.abs(low)] : [0, 1];
    const capped = logarithmic && high > ceilingOf(lists);
    if (capped) high = ceilingOf(lists);
    const z = rows.map((row) => row.values.map((value) => finiteOrNull(scaled(Math.max(value, low)))));

    this.rowHeight = Math.min(Math.max(520 / rows.length, 4), 24);
    this.plot.style.height = `${Math.max(rows.length, 1) * this.rowHeight + this.margin.t + this.margin.b}px`;
    const longest = Math.min(extremes([layers.map((name) => name.length)])[1], this.plot.clientWidth / 24, 44) | 0;
    this.margin.l = Math.max(longest * 7 + 12, MARGIN.l);
    const tickvals = rows.map((_, i) => i).filter((i) => i % Math.ceil(14 / this.rowHeight) === 0);
    const ticktext = tickvals.map((i) => asLabel(shortened(rows[i].name, longest)));
    const tickfont = { family: colour("mono"), size: 11 };

    this.relative.disabled = unit === "share";
    this.block.querySelector(".note").textContent = note;
    const shared = rows.length < chosen.length ? ", several to a row: filter to see each one" : "";
    const some = chosen.length < layers.length ? `${shown(chosen.length, "count")} of ` : "";
    const count = `${some}${shown(layers.length, "count")} layer${layers.length > 1 ? "s" : ""}${shared}.`;
    this.block.querySelector(".readout").textContent = chosen.length ? count : "No layer matches the filter.";
    const spoiled = this.spoiled(rows, edges);
    this.drawLegend(low, high, `${capped ? " or more" : ""}${logarithmic ? " (log scale)" : ""}`, spoiled.x.length, lists.some((list) => list.some(Number.isNaN)));
    const heat = {
      type: "heatmap", x: edges, y: [-0.5, ...rows.map((_, i) => i + 0.5)], z, zmin: scaled(low), zmax: scaled(high),
      colorscale: RAMP.map((own, i) => [i / (RAMP.length - 1), own]), showscale: false, ygap: this.rowHeight > 9 ? 1 : 0,
    };
    const tint = {
      ...heat, z: rows.map((row) => row.values.map((value) => (value === Infinity ? 1 : null))), zmin: 0, zmax: 1,
      colorscale: [[0, colour("bad")], [1, colour("bad")]], opacity: 0.18,
    };
    const yaxis = { ticks: "", range: [Math.max(rows.length, 1) - 0.5, -0.5], tickvals, ticktext, tickfont, showgrid: false };
    return this.render(rows.length ? [heat, ...(spoiled.x.length ? [tint, spoiled] : [])] : [], { yaxis });
  }

  // A cross on each cell that was not finite; where those are dense, on as many as have room.
  spoiled(rows, edges) {
    const [x, y, [from, to]] = [[], [], this.range];
    const gap = ((to - from) / this.innerWidth) * 12;
    let above = [];
    rows.forEach((row, i) => {
      let previous = -Infinity;
      if (i % Math.ceil(10 / this.rowHeight) === 0) above = [];
      row.values.forEach((value, column) => {
        const middle = (edges[column] + edges[column + 1]) / 2;
        if (value !== Infinity || middle - previous < gap) return;
        previous = middle;
        if (above[column]) return;
        above[column] = x.push(middle);
        y.push(i);
      });
    });
    const marker = { symbol: "x-thin", size: 6, line: { color: colour("bad"), width: 1.5 } };
    return { meta: "not finite", x, y, mode: "markers", marker };
  }

  drawLegend(low, high, remark, hasSpoiled, hasBlanks) {
    const ramp = element("i", "ramp");
    ramp.style.background = `linear-gradient(90deg, ${RAMP})`;
    const scale = element("span", "", this.worded(low));
    scale.append(ramp, this.worded(high), remark);
    this.legend.replaceChildren(scale);
    if (hasSpoiled) this.addToLegend("✕ NaN or infinite", null, "odd");
    if (hasBlanks) this.addToLegend("blank: not measured, or no gradient");
  }

  worded(value) {
    if (!Number.isFinite(value)) return Number.isNaN(value) ? "not measured" : "NaN or infinite";
    return shown(value, this.map.unit) + (this.isRelative ? " ×" : "");
  }

  describe(step, y) {
    const row = this.rows?.[Math.floor((y - this.margin.t) / this.rowHeight)];
    const column = search(this.edges ?? [], step) - 1;
    if (!row || column < 0 || column >= row.values.length) return [];
    this.tip.style.top = `${y + 12}px`;
    const from = `from ${this.page.axis} ${shown(this.map.steps[column], "count")}`;
    return [row.owners[column] ?? row.name, `${from}: ${this.worded(row.values[column])}`];
  }
}

// As `QUANTILES` in saved.py.
const QUANTILES = ["min", "5%", "25%", "median", "75%", "95%", "max"];
const BANDS = [[0, 6, 0.14, "all values"], [1, 5, 0.32, "90%"], [2, 4, 0.55, "50%"]];

class Distributions extends Figure {
  constructor(...given) {
    super(...given);
    this.choice = this.block.querySelector("select");
    this.choice.append(...this.content.tensors.map(({ name }) => element("option", "", name)));
    this.choice.addEventListener("input", () => this.draw());
  }

  get tensor() {
    return this.content.tensors[this.choice.selectedIndex];
  }

  draw() {
    const { steps, quantiles, not_finite: spoiled } = this.tensor;
    const view = this.inView(steps);
    // A lone step is drawn as a stretch, since a band needs two ends.
    const widened = (list, by) => (list.length === 1 ? [list[0] - by, list[0] + by] : list);
    const x = widened(Array.from(steps).slice(...view), 0.4);
    const of = (rank) => widened(Array.from(steps, (_, i) => finiteOrNull(quantiles[i * QUANTILES.length + rank])).slice(...view), 0);
    this.legend.replaceChildren();
    const traces = BANDS.flatMap(([low, high, opacity, name]) => {
      const fillcolor = colour("curve-0") + Math.round(255 * opacity).toString(16);
      const key = element("i", "swatch");
      key.style.background = fillcolor;
      this.addToLegend(name, key);
      const edge = { x, mode: "lines", line: { width: 0 } };
      return [{ ...edge, y: of(low) }, { ...edge, y: of(high), fill: "tonexty", fillcolor }];
    });
    traces.push({ x, y: of(3), mode: "lines", line: { color: colour("text"), width: 1.5 } });
    this.addToLegend("median", stroke(colour("text")));
    traces.push(...this.oddTrace(ODD[0], spoiled, "NaN or infinite"));
    return this.render(traces, { yaxis: { tickformat: ".3~g", type: "linear" } });
  }

  describe(step) {
    const { steps, quantiles } = this.tensor;
    const i = nearest(steps, step);
    const lines = QUANTILES.map((name, rank) => `${name}: ${shown(quantiles[i * QUANTILES.length + rank])}`);
    return [`${this.page.axis} ${shown(steps[i], "count")}`, ...lines.reverse()];
  }
}
