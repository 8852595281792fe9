// A budget's balance, and the form that changes its limit.

import { el } from "./dom.js";
import { count, dollarFormat, inUnitsOf, resetTime } from "./format.js";
import { textForm, typedDollars, typedTokens } from "./forms.js";
import { button, hint } from "./widgets.js";

const PERIODS = { day: "today", month: "this month" };

export const usedMeter = (used) =>
  el("progress", { value: Math.min(1, used), class: used >= 0.95 ? "spent" : used >= 0.8 ? "low" : null, "aria-label": "Share of the limit used" });

// Who a limit is for and how often it resets, such as "each user, per day".
export const scopeOf = ({ per, period }) => `${per ? `each ${per}` : "everyone together"}, ${period ? `per ${period}` : "in total"}`;

export function balanceSummary({ pot, name, period, limit, left, spent, held, uncertain, used, resets_at }) {
  const format = dollarFormat([left, spent, held, uncertain].map((amount) => amount.usd));
  const line = (label, amount, note) =>
    el("div", {}, el("dt", {}, label, note && el("small", {}, note)), el("dd", {}, inUnitsOf(limit, amount, format)));
  return el(
    "div",
    { key: pot, class: "balance", role: "group", "aria-label": name ?? "Budget" },
    el(
      "div",
      {},
      hint(`Left ${PERIODS[period] ?? "in total"}${name ? ` in ${name}` : ""}`),
      el("p", { class: "amount" }, el("strong", {}, inUnitsOf(limit, left, format)), ` of ${inUnitsOf(limit, limit)}`),
      usedMeter(used),
      hint(resetTime(resets_at)),
    ),
    el(
      "dl",
      { class: "lines" },
      line("Spent", spent),
      line("Reserved", held, "Held for calls in progress. What they do not use comes back."),
      line("Uncertain", uncertain, "Calls that broke off before their cost was known, counted at the most they could cost."),
    ),
  );
}

// The form for everyone's limit or, with `user`, for one user's. `find(data)` gives the limit that applies.
export function limitForm(view, { find, user }) {
  const limit = find(view.data);
  const [key, path] = [`limit ${encodeURIComponent(limit.name)} ${encodeURIComponent(user ?? "")}`, `budgets/${encodeURIComponent(limit.name)}`];
  const change = (typed) => {
    const [usd, tokens] = [typedDollars(typed.usd), typedTokens(typed.tokens)];
    if (usd === null && tokens === null) throw new Error("Give a limit in dollars, in tokens, or in both.");
    const isSame = (stored, wanted) => (stored == null || wanted == null ? stored == wanted : Number(stored) === Number(wanted));
    const isApplied = (data) => isSame(find(data)?.usd, usd) && isSame(find(data)?.tokens, tokens);
    return { write: () => view.api(path, { method: "PUT", body: { usd, tokens, user } }), isApplied };
  };
  const useDefault = (discardDrafts) =>
    view.save(key, {
      write: () => view.api(path, { method: "DELETE", query: { user } }),
      isApplied: (data) => !find(data)?.user,
      onSaved: discardDrafts,
      done: "The default applies again.",
    });
  return textForm(view, {
    key,
    label: `Limit of ${limit.name}`,
    fields: [
      { name: "usd", label: "Dollars", value: limit.usd, attributes: { inputmode: "decimal", placeholder: "No limit" } },
      { name: "tokens", label: "Tokens", value: limit.tokens == null ? null : count(limit.tokens), attributes: { inputmode: "numeric", placeholder: "No limit" } },
    ],
    change,
    extra: (discardDrafts) => limit.user && button("Use the default", () => useDefault(discardDrafts)),
  });
}

export const limitSetting = (title, description, form) =>
  el("div", { key: title, class: "setting" }, el("div", {}, el("h3", {}, title), hint(description)), form);
