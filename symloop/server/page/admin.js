// The admin's view: the global default, savings and misses, and budgets.

import { barChart } from "./chart.js";
import { balances, cachingSwitch, tuning } from "./controls.js";
import { button, card, count, dollars, el, figures, hint, table, words } from "./dom.js";
import { panel } from "./remote.js";

const SPANS = { hour: "Last 24 hours", day: "Last 30 days" };

export const adminView = (api) => [
  card("Global default", globalDefault(api)),
  card("Savings and misses", activity(api)),
  card("Budgets", budgets(api)),
];

function globalDefault(api) {
  const path = "api/settings/prompt-caching";
  return panel(
    () => api(path),
    (own, save) => {
      const change = (fields) => save(() => api(path, "PUT", fields));
      return [
        hint("It applies wherever a request, a conversation and its user have not chosen."),
        el(
          "div",
          { class: "row" },
          cachingSwitch("global", "Prompt caching", own.enabled, (enabled) => change({ enabled }), { canInherit: false }),
          tuning(own, own.strategies, "Per agent", change),
        ),
      ];
    },
  );
}

function activity(api) {
  let span = "hour";
  const choose = (chosen) => {
    span = chosen;
    view.refresh();
  };
  const view = panel(
    () => api(`api/activity?by=${span}`),
    ({ by, buckets }) => [
      el("div", { class: "row" }, Object.entries(SPANS).map(([each, label]) => button(label, () => choose(each), { "aria-pressed": String(each === by), "data-key": each }))),
      ...charts(by, buckets),
    ],
  );
  return view;
}

const day = (start) => new Date(start).toLocaleDateString("en-US", { month: "short", day: "numeric", timeZone: "UTC" });

function charts(by, buckets) {
  const sum = (numbers) => numbers.reduce((total, number) => total + Number(number), 0);
  const rows = buckets.map(({ start, calls, cost_usd, saved_usd, misses }) => ({
    when: by === "day" ? day(start) : `${day(start)}, ${start.slice(11, 16)} UTC`,
    calls,
    cost: Number(cost_usd),
    saved: Number(saved_usd),
    misses: sum(Object.values(misses)),
    causes: Object.entries(misses).map(([cause, times]) => `${words(cause)} ×${times}`).join(", "),
  }));
  const total = (field) => sum(rows.map((row) => row[field]));
  if (!total("calls")) return [hint("No model was called in this time.")];
  const ends = [rows[0].when, rows.at(-1).when];
  const money = rows.map(({ when, cost, saved }) => ({ title: `${when}: ${dollars(cost)} paid, ${dollars(saved)} saved`, values: [cost, Math.max(0, saved)] }));
  const misses = rows.map(({ when, misses, causes }) => ({ title: `${when}: ${causes || "no miss"}`, values: [misses] }));
  const active = rows.filter((row) => row.calls).map((row) => [row.when, count(row.calls), dollars(row.cost), dollars(row.saved), row.causes || "none"]);
  return [
    figures({ "Saved by caching": dollars(total("saved")), Paid: dollars(total("cost")), "Model calls": count(total("calls")), Misses: count(total("misses")) }),
    barChart({ label: `Dollars each ${by}`, series: [["uncached", "Paid"], ["read", "Saved"]], bars: money, format: dollars, ends }),
    total("misses") > 0 && barChart({ label: `Misses each ${by}`, series: [["miss", "Misses"]], bars: misses, format: count, ends, isLow: true }),
    el("details", {}, el("summary", {}, "As a table, with causes"), table(["From", "Calls", "Paid", "Saved", "Misses"], active)),
  ];
}

function budgets(api) {
  let after = "";
  const goTo = (pot) => {
    after = pot;
    view.refresh();
  };
  const view = panel(
    () => api(`api/budgets?after=${encodeURIComponent(after)}`),
    (found, save) => [
      balances(found.balances),
      el("div", { class: "row" }, after && button("First", () => goTo("")), found.has_more && button("Next", () => goTo(found.balances.at(-1).pot))),
      el("h3", {}, "Limits"),
      el("div", { class: "row limits" }, found.limits.filter((limit) => limit.usd != null).map((limit) => limitForm(api, limit, save))),
    ],
  );
  return view;
}

function limitForm(api, { name, user, per, period, usd }, save) {
  const scope = ["USD", user ? `for ${user}` : per && `per ${per}`, period && `a ${period}`].filter((part) => part).join(" ");
  const input = el("input", { value: usd, inputmode: "decimal", required: true, "data-key": `${name}/${user}` });
  const onsubmit = (event) => {
    event.preventDefault();
    save(() => api(`api/budgets/${encodeURIComponent(name)}`, "PUT", { usd: input.value, user }));
  };
  return el("form", { class: "row", onsubmit }, el("label", { class: "field" }, el("span", {}, `${name}, ${scope}`), input), el("button", {}, "Set"));
}
