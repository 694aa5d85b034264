// The page as a whole: one zoom for all figures, and reloading while the job runs.

const KINDS = { lines: Lines, stack: Stack, histogram: Histogram, HeatMaps, Distributions };
const byId = (id) => document.getElementById(id);

class Page {
  constructor({ axis, extent, marks, phases, figures }) {
    Object.assign(this, { axis, extent, marks, phases, zoomed: null, drawing: 0 });
    this.figures = [...document.querySelectorAll("[data-figure]")].map((block) => {
      const content = figures[block.dataset.figure];
      return new KINDS[content.form ?? content.kind](block, content, this);
    });
    this.ends = [byId("zoom-from"), byId("zoom-to")];
    byId("zoom").hidden = !this.figures.length;
    byId("zoom").onchange = () => this.zoom(this.ends.map((input) => parseFloat(input.value.replace(/,/g, ""))));
    byId("zoom-out").onclick = () => this.zoom(null);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.draw();
    let width = innerWidth;
    addEventListener("resize", () => width !== innerWidth && (width = innerWidth) && this.draw());
  }

  get range() {
    return this.zoomed ?? this.extent;
  }

  zoom(wanted) {
    const [first, last] = this.extent;
    const [from, to] = wanted ?? this.extent;
    const range = [Math.max(Math.floor(from), first), Math.min(Math.ceil(to), last)];
    this.zoomed = range[0] < range[1] && range[1] - range[0] < last - first ? range : null;
    return this.draw();
  }

  pointAt(step) {
    for (const figure of this.figures) figure.showCursor(step);
  }

  // Those on the screen come first. A later call takes over from an earlier one.
  async draw() {
    const turn = ++this.drawing;
    document.body.dataset.drawn = false;
    this.ends.forEach((input, end) => (input.value = shown(this.range[end], "count")));
    byId("zoom-out").disabled = !this.zoomed;
    const distance = ({ plot }) => Math.abs(plot.getBoundingClientRect().top - innerHeight / 3);
    for (const figure of [...this.figures].sort((a, b) => distance(a) - distance(b))) {
      await figure.draw();
      await new Promise((resolve) => setTimeout(resolve));
      if (turn !== this.drawing) return;
    }
    document.body.dataset.drawn = true;
  }
}

const CONTROLS = "#heat-choice, #heat-filter, #heat-relative, #spread-choice";
const setting = (control) => (control.type === "checkbox" ? "checked" : "value");

// What the reader has chosen outlasts a reload in the window's history.
function remember(page) {
  history.replaceState({
    zoomed: page.zoomed,
    controls: [...document.querySelectorAll(CONTROLS)].map((control) => [control.id, control[setting(control)]]),
    scales: page.figures.map((figure) => [figure.content.title, figure.logarithmic]),
    open: [...document.querySelectorAll("details[open] h3")].map((title) => title.textContent),
    top: scrollY,
  }, "");
}

async function restore(page) {
  const { zoomed = null, controls = [], scales = [], open = [], top } = history.state ?? {};
  for (const [id, value] of controls) {
    const control = byId(id);
    if (control) control[setting(control)] = value;
    if (control?.selectedIndex < 0) control.selectedIndex = 0;
  }
  const logarithmic = new Map(scales);
  for (const figure of page.figures) {
    if (figure.scale) figure.logarithmic = logarithmic.get(figure.content.title) || figure.logarithmic;
  }
  for (const title of document.querySelectorAll("details h3")) {
    title.closest("details").open = open.includes(title.textContent);
  }
  await page.zoom(zoomed);
  if (top) scrollTo(0, top);
}

function keepCurrent(page, seconds) {
  let busyUntil = 0;
  for (const kind of ["pointerdown", "pointermove", "keydown", "scroll"]) {
    addEventListener(kind, () => (busyUntil = Date.now() + 3000), { passive: true });
  }
  const due = Date.now() + 1000 * seconds;
  const timer = setInterval(() => {
    if (!byId("live").checked || document.hidden || Date.now() < Math.max(due, busyUntil)) return;
    clearInterval(timer);
    remember(page);
    location.reload();
  }, 250);
}

async function main() {
  for (const block of document.querySelectorAll(".table")) {
    addCsv(block, block.querySelector("h3").textContent, () => tableRows(block));
  }
  if (!window.DecompressionStream) return (byId("trouble").hidden = false);
  // In a notebook's frame, a link to an anchor would load the notebook there.
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = () => (document.querySelector(link.hash).scrollIntoView(), false);
  }
  const [data] = await Promise.all([loadData(), document.querySelector("[data-figure]") && loadPlotly()]);
  const page = new Page(data);
  await restore(page);
  if (Number(document.body.dataset.reload)) keepCurrent(page, Number(document.body.dataset.reload));
}

main();
