// The controls of a caching preference, at any level.

import { el } from "./dom.js";
import { outcome } from "./forms.js";

const SOURCES = { session: "this conversation", user: "your preference", global: "the global default", agent: "the agent's own setting" };

export const decided = ({ enabled, source }) => `${enabled ? "on" : "off"}, from ${SOURCES[source]}`;

// `read(data)` gives the level's `enabled`, `strategy` and `ttl`, and `write(fields)` changes some. With `offered`, the
// server's `strategies` and `ttls`, those two can be chosen as well. `unset` names the choice of none.
export function cachingControls(view, { read, write, offered, unset = "Inherit", canInherit = true }) {
  const key = (field) => `caching ${field}`;
  const shown = (field) => view.shown(key(field), read(view.data)[field]);
  const choose = (field, value) =>
    view.save(key(field), { value, write: () => write({ [field]: value }), isApplied: (data) => read(data)[field] === value });
  const withOutcome = (field, control) => el("div", { class: "control" }, control, outcome(view, key(field)));

  const radios = [...(canInherit ? [["Inherit", null]] : []), ["On", true], ["Off", false]].map(([label, value]) => {
    const radio = el("input", { type: "radio", name: "caching", checked: value === shown("enabled"), onchange: () => choose("enabled", value) });
    return el("label", {}, radio, el("span", {}, label));
  });
  const select = (field, label, values) => {
    const option = (value) => el("option", { key: value, value }, values.includes(value) ? value : `${value} (not available)`);
    const options = [el("option", { value: "" }, unset), [...new Set([...values, shown(field)])].filter((value) => value).map(option)];
    const control = el("select", { value: shown(field) ?? "", onchange: ({ target }) => choose(field, target.value || null) }, options);
    return withOutcome(field, el("label", { class: "field" }, el("span", {}, label), control));
  };
  return el(
    "div",
    { class: "row controls" },
    withOutcome("enabled", el("fieldset", { class: "switch" }, el("legend", {}, "Prompt caching"), el("div", {}, radios))),
    offered && [select("strategy", "Strategy", offered.strategies), select("ttl", "Cache lifetime (TTL)", offered.ttls)],
  );
}
