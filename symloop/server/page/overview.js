// The admin's first screen: what was spent and saved, on what, and why requests missed the cache.

import { linkTo } from "./address.js";
import { balanceSummary } from "./budgets.js";
import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { capitalized, count, counted, dollarFormat, dollars, utcDay } from "./format.js";
import { card, choices, empty, figures, hint, table } from "./widgets.js";

const PERIODS = [["1", "Today"], ["7", "7 days"], ["30", "30 days"]];

export const daysOf = (params) => (PERIODS.some(([days]) => days === params.days) ? params.days : "1");

export const periodChoice = (params) => choices("Period", "days", daysOf(params), PERIODS);

export const overviewScreen = {
  title: "Overview",

  load: (api, params) => api("overview", { query: { days: daysOf(params), by: params.by } }),

  render: (view) => [spending(view), breakdown(view), misses(view.data), sharedBudgets(view.data)],
};

function spending({ data: { total, days }, params }) {
  const format = dollarFormat([total.cost_usd, total.saved_usd, total.uncertain_usd]);
  const uncached = Number(total.cost_usd) + Number(total.saved_usd);
  const share = total.saved_usd > 0 ? `${Math.round((100 * total.saved_usd) / uncached)}% off the bill without it` : "After the cost of cache writes";
  const bars = days.map(({ day, cost_usd, saved_usd }) => ({
    title: `${utcDay(day)}: ${dollars(cost_usd)} spent, ${dollars(saved_usd)} saved`,
    values: [Number(cost_usd), Math.max(0, saved_usd)],
  }));
  return card(
    "Spending",
    { tools: periodChoice(params) },
    figures([
      ["Spent", format(total.cost_usd), daysOf(params) === "1" ? "Since midnight UTC" : "Up to now, in UTC days"],
      ["Saved by caching", format(total.saved_usd), share],
      ["Uncertain", format(total.uncertain_usd), el("a", { href: linkTo("admin/uncertain") }, "Calls with no known cost")],
      ["Model calls", count(total.calls), counted(total.tokens, "token")],
    ]),
    barChart({
      label: `Each of the last ${days.length} days`,
      series: [["read", "Spent"], ["saved", "Saved"]],
      bars,
      format: dollars,
      ends: [utcDay(days[0].day), "Today"],
    }),
  );
}

function breakdown({ data: { total, breakdown, dimensions }, params }) {
  const { by, rows, others } = breakdown;
  const items = [...rows, ...(others ? [{ ...others, label: `${count(others.count)} more` }] : [])];
  const format = dollarFormat([total.cost_usd, total.saved_usd, total.uncertain_usd]);
  const name = ({ label, value }) => {
    if (label || !value) return label ?? `No ${by}`;
    return by === "user" ? el("a", { href: linkTo("admin/users", { q: value, user: value, days: params.days }) }, value) : value;
  };
  const columns = [
    { name: capitalized(by), cell: name },
    { name: "Calls", cell: (item) => count(item.calls) },
    { name: "Saved", cell: (item) => format(item.saved_usd) },
    { name: "Uncertain", cell: (item) => format(item.uncertain_usd) },
    { name: "Spent", cell: (item) => format(item.cost_usd) },
  ];
  return card(
    "Where it went",
    { tools: choices("Group by", "by", by, dimensions.map((each) => [each, capitalized(each)])) },
    rows.length ? table({ label: `Spend by ${by}`, columns, items, footer: { ...total, label: "Total" } }) : empty("No model was called in this period."),
  );
}

function misses({ misses }) {
  const total = (field) => misses.reduce((sum, miss) => sum + Number(miss[field]), 0);
  const footer = { title: "Total", count: total("count"), cost_usd: total("cost_usd") };
  const format = dollarFormat([footer.cost_usd]);
  const columns = [
    { name: "Cause and remedy", cell: ({ title, remedy }) => [title, remedy && el("small", {}, remedy)] },
    { name: "Misses", cell: (miss) => count(miss.count) },
    { name: "Extra cost", cell: (miss) => format(miss.cost_usd) },
  ];
  return card(
    "Cache misses",
    {},
    hint("A miss is a call that paid again for text which the call before it had cached."),
    misses.length ? table({ label: "Misses by cause", columns, items: misses, footer }) : empty("No call missed the cache in this period."),
  );
}

const sharedBudgets = ({ shared }) =>
  shared.length > 0 && card("Shared budgets", { tools: el("a", { href: linkTo("admin/settings") }, "Change limits") }, shared.map(balanceSummary));
