"use strict";
const config = JSON.parse(document.body.dataset.config);
const { site } = document.body.dataset; // empty for heads
const panel = document.getElementById("chosen");
const body = document.querySelector("#heads tbody");
const maps = [...document.querySelectorAll("#maps > .scroll > .figure")];

async function draw(element) {
  const bytes = Uint8Array.from(atob(element.dataset.figure), (character) => character.charCodeAt(0));
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { data, layout } = await new Response(json).json();
  // Plotly would take a quick click on the next head for a double click.
  const own = maps.includes(element) ? { doubleClick: false, showTips: false } : {};
  // Another head may have been chosen in the meantime.
  if (element.isConnected) await Plotly.newPlot(element, data, layout, { ...config, ...own });
}

async function choose(name) {
  const own = document.getElementById(`head-${name}`) ?? document.getElementById("unlisted");
  const title = Object.assign(document.createElement("h3"), { textContent: site ? name : `Head ${name}` });
  panel.querySelectorAll(".figure").forEach((element) => Plotly.purge(element));
  panel.replaceChildren(title, own.content.cloneNode(true));
  for (const row of body.rows) row.classList.toggle("chosen", row.dataset.head === name);

  const [x, y] = site ? [Number(name.split(".")[1]), 0] : name.split(".").map(Number);
  const frame = { type: "rect", x0: x - 0.6, x1: x + 0.6, y0: y - 0.6, y1: y + 0.6, line: { color: "black", width: 2 } };
  await Promise.all([
    ...maps.map((map) => Plotly.relayout(map, { shapes: [frame] })),
    ...[...panel.querySelectorAll(".figure")].map(draw),
  ]);
}

function show(name) {
  choose(name);
  const { top } = panel.getBoundingClientRect();
  if (top < 0 || top > innerHeight - 300) panel.scrollIntoView();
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
  for (const header of document.querySelectorAll("#heads th")) header.onclick = () => sortBy(header);
  const first = body?.rows[0].dataset.head; // not every page has a table of heads
  for (const element of document.querySelectorAll(".figure")) await draw(element);
  for (const map of maps) map.on("plotly_click", ({ points: [{ x, y }] }) => show(site ? `${site}.${x}` : `${x}.${y}`));
  for (const row of body?.rows ?? []) row.onclick = () => show(row.dataset.head);
  if (first) await choose(first);
  document.body.classList.add("ready");
}

start();
