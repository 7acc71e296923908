"use strict";
const config = JSON.parse(document.body.dataset.config);
const { site: kind } = document.body.dataset;
const panel = document.getElementById("chosen");
const body = document.querySelector("#heads tbody");
const maps = [...document.querySelectorAll("#maps > .figure")];
const listed = [...document.querySelectorAll("template[data-anchor]")];
const cells = listed.map(({ dataset }) => [Number(dataset.layer), Number(dataset.head)]);
const SLIP = 24; // pixels that a pointer may move during a click
const FINGER = 14; // pixels by which a tap may miss
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
let chosen; // [layer, head]

const anchorOf = ([layer, head]) => (kind === "head" ? `head-${layer}.${head}` : `${kind}.${layer}`);
const least = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best), items[0]);

function linkedCell() {
  const match = location.hash.match(kind === "head" ? /^#head-(\d+)\.(\d+)$/ : `^#${kind}\\.(\\d+)$`);
  return match && [Number(match[1]), Number(match[2] ?? 0)];
}

// A few pixels outside the chosen cell, or it would cover a small one.
function frame({ xaxis, yaxis, width, height }) {
  const around = (at, { range: [low, high] }, pixels) => [-1, 1].map((side) => at + side * (0.5 + (3 * (high - low)) / pixels));
  const [[x0, x1], [y0, y1]] = [around(chosen[0], xaxis, width), around(chosen[1], yaxis, height)];
  return [{ type: "rect", x0, x1, y0, y1, line: { color: "black", width: 2 } }];
}

async function draw(element) {
  const bytes = Uint8Array.from(atob(element.dataset.figure), (character) => character.charCodeAt(0));
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { data, layouts } = await new Response(json).json();
  if (!element.isConnected) return; // another site was chosen in the meantime
  const width = element.clientWidth;
  const widths = Object.keys(layouts);
  const layout = layouts[widths.findLast((needed) => needed <= width) ?? widths[0]];
  // Dragging does nothing until the zoom button is pressed, so a swipe scrolls and a click may slip.
  Object.assign(layout, { width, height: layout.height ?? 450, dragmode: false });
  if (maps.includes(element)) layout.shapes = frame(layout);
  for (const side of ["width", "height"]) element.style.setProperty(`--${side}`, layout[side]);
  await Plotly.newPlot(element, data, layout, { ...config, responsive: false, doubleClick: false, showTips: false });
  for (const svg of element.querySelectorAll(".main-svg")) svg.setAttribute("viewBox", `0 0 ${width} ${layout.height}`);
}

async function drawAll() {
  for (const element of document.querySelectorAll(".figure")) {
    if (element.layout?.width !== element.clientWidth) await draw(element);
  }
}

function fillPanel(cell) {
  chosen = cell;
  const anchor = anchorOf(cell);
  const own = listed.find(({ dataset }) => dataset.anchor === anchor) ?? document.getElementById("unlisted");
  const heading = { id: anchor, tabIndex: -1, textContent: anchor.replace("head-", "Head ") };
  panel.querySelectorAll(".figure").forEach((element) => Plotly.purge(element));
  panel.replaceChildren(Object.assign(document.createElement("h3"), heading), own.content.cloneNode(true));
  for (const row of body.rows) row.classList.toggle("chosen", row.dataset.anchor === anchor);
}

function choose(cell) {
  if (anchorOf(cell) === anchorOf(chosen)) return;
  fillPanel(cell);
  for (const map of maps) Plotly.relayout(map, { shapes: frame(map.layout) });
  panel.querySelectorAll(".figure").forEach(draw);
}

// Each choice has an address, so it can be linked to, and Back returns to the one before.
function visit(cell) {
  if (location.hash !== `#${anchorOf(cell)}`) history.pushState(null, "", `#${anchorOf(cell)}`);
  choose(cell);
  const { top } = panel.getBoundingClientRect();
  if (top < 0 || top > innerHeight - 200) panel.scrollIntoView();
}

// The cell that was pressed. A finger is wider than a large map's cells, so it gets a listed one that is near.
function pressedCell(map, { clientX, clientY, pointerType }) {
  const box = map.querySelector(".nsewdrag").getBoundingClientRect();
  const [xs, ys] = [map.layout.xaxis.range, map.layout.yaxis.range];
  const [across, up] = [box.width / (xs[1] - xs[0]), box.height / (ys[1] - ys[0])];
  const [x, y] = [xs[0] + (clientX - box.left) / across, ys[0] + (box.bottom - clientY) / up];
  const distance = (cell) => Math.hypot((cell[0] - x) * across, (cell[1] - y) * up);
  const nearest = least(cells, distance);
  return pointerType === "touch" && distance(nearest) < FINGER ? nearest : [Math.round(x), Math.round(y)];
}

function listenTo(map) {
  map.tabIndex = 0;
  map.onpointerdown = (down) => {
    if (down.button || !down.target.matches(".nsewdrag")) return;
    const cell = pressedCell(map, down);
    // A swipe ends in a cancel, and not in a release.
    window.onpointerup = window.onpointercancel = (up) => {
      window.onpointerup = window.onpointercancel = null;
      if (up.type === "pointerup" && Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) < SLIP) visit(cell);
    };
  };
  map.onkeydown = (event) => {
    const step = ARROWS[event.key];
    if (!step || event.altKey || event.metaKey) return; // those mean Back and Forward
    event.preventDefault();
    const ahead = ([x, y]) => (x - chosen[0]) * step[0] + (y - chosen[1]) * step[1];
    const aside = ([x, y]) => Math.abs((x - chosen[0]) * step[1] + (y - chosen[1]) * step[0]);
    const next = least(cells.filter((cell) => ahead(cell) > 0), (cell) => ahead(cell) + aside(cell));
    if (!next) return;
    history.replaceState(null, "", `#${anchorOf(next)}`);
    choose(next);
  };
}

function sortBy(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const rows = [...body.rows].map((row) => [JSON.parse(row.cells[header.cellIndex].dataset.order), row]);
  // A missing value is last either way.
  rows.sort(([a], [b]) => (a === null) - (b === null) || sign * ((a > b) - (a < b)));
  body.append(...rows.map(([, row]) => row));
}

async function start() {
  if (panel) fillPanel(linkedCell() ?? cells[0]); // not every page has sites
  await drawAll();
  // Figures have only now got their heights.
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
  maps.forEach(listenTo);
  for (const header of document.querySelectorAll("#heads th")) header.onclick = () => sortBy(header);
  for (const [i, row] of [...(body?.rows ?? [])].entries()) {
    row.onclick = (event) => {
      if (event.ctrlKey || event.metaKey) return; // a new tab
      event.preventDefault();
      visit(cells[i]);
      panel.firstChild.focus({ preventScroll: true });
    };
  }
  window.onhashchange = () => {
    const cell = location.hash ? linkedCell() : cells[0];
    if (panel && cell) choose(cell);
  };
  let resizing;
  window.onresize = () => {
    clearTimeout(resizing);
    resizing = setTimeout(() => matchMedia("print").matches || drawAll(), 200);
  };
  document.body.classList.add("ready");
}

start();
