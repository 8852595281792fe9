// Building elements. A string always becomes a text node, so nothing from a user or a model is ever read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child));
  return element;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const hint = (...text) => el("p", { class: "hint" }, text);

export const button = (label, onclick, attributes = {}) => el("button", { type: "button", onclick, ...attributes }, label);

export const card = (title, ...content) => el("section", { class: "card", "aria-label": title }, el("h2", {}, title), content);

// On a phone each row becomes a block, and each cell shows its column's name.
export function table(columns, rows) {
  const cell = (value, index) =>
    el(index ? "td" : "th", { scope: !index && "row", "data-label": index ? columns[index] : null }, value);
  return el(
    "table",
    {},
    el("thead", {}, el("tr", {}, columns.map((name) => el("th", { scope: "col" }, name)))),
    el("tbody", {}, rows.map((row) => el("tr", {}, row.map(cell)))),
  );
}

export const figures = (entries) =>
  el("dl", { class: "figures" }, Object.entries(entries).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))));

export function dollars(usd) {
  if (usd == null) return "unpriced";
  const digits = Math.abs(usd) < 1 && Number(usd) !== 0 ? 4 : 2;
  return Number(usd).toLocaleString("en-US", { style: "currency", currency: "USD", maximumFractionDigits: digits });
}

export const count = (number) => (number == null ? "unknown" : number.toLocaleString("en-US"));

export const words = (label) => label.replaceAll("_", " ");

export const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
