// The parts that screens are made of.

import { currentAddress, linkWith } from "./address.js";
import { drawInto, el } from "./dom.js";
import { count } from "./format.js";

const SEARCH_DELAY_MS = 200;

export const hint = (...text) => el("p", { class: "hint" }, text);

export const empty = (...text) => el("p", { class: "empty" }, text);

export const row = (...content) => el("div", { class: "row" }, content);

export const badge = (text, kind = "") => [" ", el("span", { class: `badge ${kind}` }, text)];

export const button = (label, onclick, attributes = {}) => el("button", { type: "button", onclick, ...attributes }, label);

export const card = (title, { tools, kind = "" }, ...content) =>
  el("section", { key: title, class: `card ${kind}`, "aria-label": title }, el("header", {}, el("h2", { tabindex: -1 }, title), tools), content);

// Each entry is a name, a value, and perhaps a line that explains it.
export const figures = (entries) =>
  el(
    "dl",
    { class: "figures" },
    entries.map(([name, value, note]) => el("div", {}, el("dt", {}, name), el("dd", {}, value), note && el("dd", { class: "hint" }, note))),
  );

// Links that choose one value of a parameter of the URL. `options` are [value, label].
export const choices = (label, parameter, chosen, options) =>
  el(
    "div",
    { class: "choices", role: "group", "aria-label": label },
    options.map(([value, text]) => el("a", { href: linkWith({ [parameter]: value, page: null }), "aria-current": value === chosen && "true" }, text)),
  );

// A column has a `name`, and `cell(item)` for its content. `sort` makes its heading a link, `isText` aligns it left, and
// `isAction` hides its name. `below(item)` may give content for a row under the item's.
// On a phone each row becomes a block, in which each cell shows its column's name.
export function table({ label, columns, items, keyOf, sorting, below, footer }) {
  const kind = (column, index) => (column.isAction ? "action" : column.isText || !index ? "text" : "number");
  const heading = (column, index) => {
    const direction = column.sort && sorting.by === column.sort && (sorting.isAscending ? "ascending" : "descending");
    const order = direction ? (sorting.isAscending ? "desc" : "asc") : index ? "desc" : "asc";
    const name = column.sort ? el("a", { href: linkWith({ sort: column.sort, order, page: null }) }, column.name) : el("span", {}, column.name);
    return el("th", { scope: "col", class: `${kind(column, index)}${column.sort ? " sortable" : ""}`, "aria-sort": direction }, name);
  };
  const cells = (item) =>
    columns.map((column, index) =>
      el(index ? "td" : "th", { scope: !index && "row", class: kind(column, index), "data-label": index > 0 && column.name }, column.cell(item)),
    );
  const rows = items.map((item, index) => {
    const [key, extra] = [keyOf?.(item) ?? index, below?.(item)];
    return [el("tr", { key }, cells(item)), extra && el("tr", { key: `below ${key}`, class: "below" }, el("td", { colspan: columns.length }, extra))];
  });
  return el(
    "table",
    { "aria-label": label },
    el("thead", {}, el("tr", {}, columns.map(heading))),
    el("tbody", {}, rows),
    footer && el("tfoot", {}, el("tr", {}, cells(footer))),
  );
}

// The buttons count from the rows that are shown, and the second click of a double click does nothing.
export function pager({ offset, pageSize, total, labels: [back, forward] = ["Previous", "Next"] }) {
  if (!total) return null;
  const [page, pages] = [offset / pageSize + 1, Math.ceil(total / pageSize)];
  const turn = (label, to, isPossible) =>
    button(label, (event) => isPossible && event.detail < 2 && location.assign(linkWith({ page: to > 1 ? to : null })), { "aria-disabled": !isPossible && "true" });
  return el(
    "div",
    { class: "pager" },
    hint(`${count(offset + 1)}–${count(Math.min(total, offset + pageSize))} of ${count(total)}`),
    pages > 1 && row(turn(back, page - 1, page > 1), turn(forward, page + 1, page < pages)),
  );
}

// Load the page at `offset` or, if rows have gone and that is now past the end, the last one.
export async function loadPage(api, path, { query, offset, pageSize }) {
  const found = await api(path, { query: { ...query, offset, limit: pageSize } });
  const last = Math.max(0, Math.ceil(found.total / pageSize) - 1) * pageSize;
  return offset > last ? loadPage(api, path, { query, offset: last, pageSize }) : { ...found, offset, pageSize };
}

let searchTimer;

export function searchBox(view, label) {
  const oninput = ({ target }) => {
    view.drafts.set("search", target.value);
    clearTimeout(searchTimer);
    searchTimer = setTimeout(() => {
      if (target.isConnected) location.replace(linkWith({ q: target.value, page: null }));
      view.drafts.delete("search");
    }, SEARCH_DELAY_MS);
  };
  const value = view.drafts.get("search") ?? currentAddress().params.q ?? "";
  return el("input", { id: "search", type: "search", "aria-label": label, placeholder: label, maxlength: 200, value, oninput });
}

// Resolves to whether the person agreed to something that cannot be undone.
export function confirmed({ title, text, action }) {
  const dialog = document.querySelector("dialog");
  const buttons = row(el("button", { value: "no", autofocus: true }, "Cancel"), el("button", { value: "yes", class: "danger solid" }, action));
  drawInto(dialog, el("form", { method: "dialog" }, el("h2", { id: "dialog-title" }, title), el("p", {}, text), buttons));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
