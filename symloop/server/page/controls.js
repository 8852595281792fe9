// What both views show: the caching switch, the strategy and TTL, and balances.

import { count, dollars, el, hint, table } from "./dom.js";

const SOURCES = { session: "this conversation", user: "your preference", global: "the global default", agent: "the agent's own setting" };
const TTLS = ["5m", "30m", "1h", "12h"];
const ON_OFF = [["On", true], ["Off", false]];

export const decided = ({ enabled, source }) => `${enabled ? "on" : "off"}, from ${SOURCES[source]}`;

export function cachingSwitch(name, legend, value, onChange, { canInherit = true } = {}) {
  const options = [...(canInherit ? [["Inherit", null]] : []), ...ON_OFF].map(([label, option]) => {
    const radio = { type: "radio", name, checked: option === value, "data-key": `${name} ${label}`, onchange: () => onChange(option) };
    return el("label", {}, el("input", radio), el("span", {}, label));
  });
  return el("fieldset", { class: "switch" }, el("legend", {}, legend), el("div", {}, options));
}

export function tuning({ strategy, ttl }, strategies, unset, onChange) {
  const select = (label, field, value, choices) => {
    const options = [...new Set([null, ...choices, value])].map((choice) =>
      el("option", { value: choice ?? "", selected: choice === value }, choice ?? unset),
    );
    const onchange = (event) => onChange({ [field]: event.target.value || null });
    return el("label", { class: "field" }, el("span", {}, label), el("select", { "data-key": field, onchange }, options));
  };
  return [select("Strategy", "strategy", strategy, strategies), select("TTL", "ttl", ttl, TTLS)];
}

export function balances(rows) {
  if (!rows.length) return hint("No budget applies.");
  return table(
    ["Budget", "Limit", "Spent", "Held", "Uncertain"],
    rows.map(({ label, limit, spent, held, uncertain, used }) => [
      [label.replace(/^budget '([^']*)'/, "$1"), el("meter", { value: used, high: 0.8, optimum: 0, "aria-label": "Share used" })],
      ...[limit, spent, held, uncertain].map((amount) => inUnitsOf(limit, amount)),
    ]),
  );
}

const inUnitsOf = (limit, { usd, tokens }) =>
  [limit.usd != null && dollars(usd), limit.tokens != null && `${count(tokens)} tokens`].filter((part) => part).join(", ");
