// Stacked bars. The drawing stretches to any width, so its labels are ordinary text around it.

import { el, svg } from "./dom.js";

// `series` are [class, name]. Each bar has a `title`, one of `values` for each series, and perhaps a `flag`.
export function barChart({ label, series, bars, format, ends, flagName }) {
  const total = (bar) => bar.values.reduce((sum, value) => sum + value, 0);
  const top = bars.reduce((most, bar) => Math.max(most, total(bar)), 0);
  const slots = Math.max(bars.length, 12);

  const drawn = bars.map((bar, x) => {
    let y = 100;
    const parts = bar.values.map((value, index) => {
      const height = top ? (100 * value) / top : 0;
      return svg("rect", { class: series[index][0], x: x + 0.12, width: 0.76, y: (y -= height), height });
    });
    const flag = bar.flag && svg("rect", { class: "miss", x: x + 0.12, width: 0.76, y: 102, height: 3 });
    return svg("g", {}, svg("title", {}, bar.title), svg("rect", { class: "slot", x, width: 1, y: 0, height: 100 }), parts, flag);
  });
  const line = (y) => svg("line", { x1: 0, x2: slots, y1: y, y2: y });
  const key = ([kind, name]) => el("span", { class: `key ${kind}` }, name);
  const keys = [...series, ...(bars.some((bar) => bar.flag) ? [["miss", flagName]] : [])];

  return el(
    "figure",
    { class: "chart" },
    el("figcaption", {}, el("strong", {}, label), keys.length > 1 && el("span", { class: "keys" }, keys.map(key))),
    el("div", { class: "scale", "aria-hidden": "true" }, el("span", {}, format(top)), el("span", {}, format(0))),
    svg("svg", { viewBox: `0 0 ${slots} 105`, preserveAspectRatio: "none", role: "img", "aria-label": label }, line(0), line(50), line(100), drawn),
    el("div", { class: "ends", "aria-hidden": "true" }, ends.map((end) => el("span", {}, end))),
  );
}
