"use strict";

// Elements, tables and charts. Strings only ever become text nodes, so no name can become markup.

const CHART = { width: 580, height: 270, left: 62, right: 558, top: 14, bottom: 232 };

const number = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 }).format;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const quiet = (text) => html("span", { class: "quiet" }, text);
const show = (id, ...children) => document.getElementById(id).replaceChildren(...children.flat());

/** Rows are made a page at a time. A column whose name starts with ">" holds numbers. */
function table(columns, items, cells, page = 10) {
  if (!items.length) return quiet("None.");
  const align = (column) => (columns[column].startsWith(">") ? { class: "number" } : {});
  const body = html("tbody");
  const more = html("button", { click: () => extend(Math.max(page, 50)) });
  function extend(count) {
    for (const item of items.slice(body.rows.length, body.rows.length + count)) {
      body.append(
        html(
          "tr",
          {},
          cells(item).map((cell, n) => html("td", align(n), cell)),
        ),
      );
    }
    more.hidden = body.rows.length === items.length;
    more.textContent = `Show more (${items.length - body.rows.length} left)`;
  }
  extend(page);
  const head = columns.map((name, n) => html("th", align(n), name.replace(">", "")));
  return html("div", {}, html("table", {}, html("thead", {}, html("tr", {}, head)), body), more);
}

function legend(entries) {
  const key = ([text, colour]) =>
    html("span", {}, html("i", { style: `background:${colour}` }), text);
  return html("div", { class: "legend" }, entries.map(key));
}

/** Each axis is {label, scale, ticks, format}, where scale gives a fraction of its length. */
function chart(horizontal, vertical, draw) {
  const { width, height, left, right, top, bottom } = CHART;
  const x = (value) => left + (right - left) * horizontal.scale(value);
  const y = (value) => bottom - (bottom - top) * vertical.scale(value);
  const label = (at, anchor, text) => svg("text", { ...at, "text-anchor": anchor }, text);
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img" },
    horizontal.ticks.map((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
      label({ x: x(tick), y: bottom + 15 }, "middle", horizontal.format(tick)),
    ]),
    vertical.ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      label({ x: left - 6, y: y(tick) + 4 }, "end", vertical.format(tick)),
    ]),
    label({ x: (left + right) / 2, y: height - 4 }, "middle", horizontal.label),
    label(
      { transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)` },
      "middle",
      vertical.label,
    ),
    draw(x, y),
  );
}

function linearAxis(label, low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 6);
  const ticks = [];
  for (let n = Math.ceil(low / step); n * step <= high; n++) ticks.push(n * step);
  return { label, ticks, format: number, scale: (value) => (value - low) / (high - low) };
}

function logAxis(label, low, high) {
  const ticks = Array.from({ length: high - low + 1 }, (_, n) => 10 ** (low + n));
  const scale = (value) => Math.min(1, Math.max(0, (Math.log10(value) - low) / (high - low)));
  return { label, ticks, format: number, scale };
}
