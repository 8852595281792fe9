// A user's first screen: what is left to spend, their conversations, and their caching preference.

import { linkTo, offsetOf } from "./address.js";
import { balanceSummary } from "./budgets.js";
import { cachingControls, decided } from "./caching.js";
import { deleteConversation, nameOf } from "./conversation.js";
import { el } from "./dom.js";
import { counted, dollarFormat, inUnitsOf, moment, resetTime, size } from "./format.js";
import { outcome } from "./forms.js";
import { badge, button, card, choices, empty, hint, loadPage, pager, searchBox, table } from "./widgets.js";

const PAGE_SIZE = 10;

const orderOf = (params) => (params.sort === "cost" ? "cost" : "recent");

const conversationLink = (session) => el("a", { href: linkTo("user/conversation", { id: session.id }), dir: "auto" }, nameOf(session));

export const usageScreen = {
  title: "My usage",

  async load(api, params) {
    const [settings, budgets, waiting, list] = await Promise.all([
      api("user/settings"),
      api("user/budgets"),
      api("sessions", { query: { waiting: true, limit: 5 } }),
      loadPage(api, "sessions", { query: { q: params.q, sort: orderOf(params) }, offset: offsetOf(params, PAGE_SIZE), pageSize: PAGE_SIZE }),
    ]);
    return { settings, budgets, waiting, list };
  },

  subtitle: ({ settings }) => ["Signed in as ", el("strong", {}, settings.user)],

  render: (view) => [waitingApprovals(view.data.waiting), budget(view.data.budgets), conversations(view), preference(view)],
};

function waitingApprovals({ sessions, total }) {
  if (!total) return null;
  const more = total - sessions.length;
  return card(
    "Waiting for your approval",
    { kind: "attention" },
    el("ul", {}, sessions.map((session) => el("li", { key: session.id }, conversationLink(session)))),
    more > 0 && hint(`And ${counted(more, "older conversation")}.`),
  );
}

function budget({ balances, shared }) {
  const warning = ({ name, left, resets_at }) =>
    el(
      "p",
      { class: "notice" },
      el("strong", {}, `The limit that everyone shares, ${name}, has ${inUnitsOf(left, left)} left. `),
      `It stops your requests before your own limit does. ${resetTime(resets_at)}`,
    );
  return card("Your budget", {}, shared.map(warning), balances.length ? balances.map(balanceSummary) : empty("No budget of your own applies."));
}

function conversations(view) {
  const { list, budgets } = view.data;
  const { used_bytes, quota_bytes, retention_days } = budgets.storage;
  const format = dollarFormat(list.sessions.map((session) => session.cost_usd));
  const remove = (session) =>
    deleteConversation(view, session, { isApplied: (data) => !data.list.sessions.some((each) => each.id === session.id) });
  const columns = [
    {
      name: "Conversation",
      cell: (session) => [conversationLink(session), session.is_waiting && badge("Needs approval", "warn"), el("small", {}, [session.id, session.agent].filter((part) => part).join(" · "))],
    },
    { name: "Last used", cell: (session) => moment(session.updated_at) },
    { name: "Cost", cell: (session) => format(session.cost_usd) },
    { name: "Actions", isAction: true, cell: (session) => button("Delete", () => remove(session), { class: "small danger", "aria-label": `Delete ${session.id}` }) },
  ];
  const order = choices("Order", "sort", orderOf(view.params), [["recent", "Latest"], ["cost", "Highest cost"]]);
  const none = view.params.q ? `No conversation's id or first message has “${view.params.q}” in it.` : "None yet. A request with an X-Session-Id header starts one.";
  return card(
    "Conversations",
    { tools: el("div", { class: "row tools" }, searchBox(view, "Search conversations"), order) },
    outcome(view, "delete"),
    list.total ? table({ label: "Conversations", columns, items: list.sessions, keyOf: (session) => session.id }) : empty(none),
    pager({ ...list, labels: orderOf(view.params) === "recent" ? ["Newer", "Older"] : undefined }),
    hint(
      `Your conversations take ${size(used_bytes)} of your ${size(quota_bytes)}.`,
      retention_days != null && ` Each is deleted ${counted(retention_days, "day")} after its last use.`,
    ),
  );
}

function preference(view) {
  const { settings } = view.data;
  return card(
    "Your preference",
    {},
    hint(`With caching on, the provider charges less for the part of a prompt that it has seen lately. Inherit means ${decided(settings.inherited)}.`),
    cachingControls(view, {
      read: ({ settings }) => ({ enabled: settings.prompt_caching_enabled, strategy: settings.prompt_caching_strategy, ttl: settings.prompt_caching_ttl }),
      write: (body) => view.api("user/settings", { method: "PUT", body }),
      offered: settings,
    }),
  );
}
