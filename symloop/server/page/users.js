// The admin's table of users, with each user's limits, tokens and data.

import { linkWith, offsetOf } from "./address.js";
import { limitForm, limitSetting, usedMeter } from "./budgets.js";
import { el } from "./dom.js";
import { count, dollarFormat, inUnitsOf, moment } from "./format.js";
import { outcome } from "./forms.js";
import { daysOf, periodChoice } from "./overview.js";
import { badge, button, card, confirmed, empty, loadPage, pager, row, searchBox, table } from "./widgets.js";

const PAGE_SIZE = 20;
const SORTS = ["user", "calls", "saved", "cost", "limit", "left"];

const sortingOf = ({ sort, order }) => ({ by: SORTS.includes(sort) ? sort : "cost", isAscending: order === "asc" });

export const usersScreen = {
  title: "Users",

  async load(api, params) {
    const { by, isAscending } = sortingOf(params);
    const query = { days: daysOf(params), q: params.q, sort: by, order: isAscending ? "asc" : "desc" };
    const [list, managed] = await Promise.all([
      loadPage(api, "users", { query, offset: offsetOf(params, PAGE_SIZE), pageSize: PAGE_SIZE }),
      params.user ? api("users/details", { query: { user: params.user } }) : null,
    ]);
    return { list, managed };
  },

  render(view) {
    const { list, managed } = view.data;
    const format = dollarFormat(list.users.flatMap((user) => [user.cost_usd, user.saved_usd]));
    const formatLeft = dollarFormat(list.users.map((user) => user.left.usd));
    const isManaged = ({ user }) => user === managed?.user;
    const toggle = (item) =>
      button(isManaged(item) ? "Close" : "Manage", () => location.replace(linkWith({ user: isManaged(item) ? null : item.user })), {
        class: "small",
        "aria-label": `Manage ${item.user}`,
        "aria-expanded": String(isManaged(item)),
      });
    const columns = [
      { name: "User", sort: "user", cell: ({ user, has_own_limit }) => [el("bdi", {}, user), has_own_limit && badge("Own limit")] },
      { name: "Calls", sort: "calls", cell: (user) => count(user.calls) },
      { name: "Saved", sort: "saved", cell: (user) => format(user.saved_usd) },
      { name: "Spent", sort: "cost", cell: (user) => format(user.cost_usd) },
      { name: "Daily limit", sort: "limit", cell: ({ limit }) => inUnitsOf(limit, limit) },
      { name: "Left today", sort: "left", cell: ({ limit, left, used }) => [inUnitsOf(limit, left, formatLeft), usedMeter(used)] },
      { name: "Actions", isAction: true, cell: toggle },
    ];
    const { q } = view.params;
    const none = q ? ["No user's id has “", q, "” in it. ", el("a", { href: linkWith({ user: q.trim() }) }, "Set up a user with this id")] : "Nobody has used the server in this period.";
    const below = (item) => isManaged(item) && management(view);
    return card(
      "Spend and limits",
      { tools: el("div", { class: "row tools" }, searchBox(view, "Search users"), periodChoice(view.params)) },
      managed && !list.users.some(isManaged) && el("div", { key: "unlisted", class: "below" }, row(el("h3", {}, managed.user), toggle(managed)), management(view)),
      list.total ? table({ label: "Users", columns, items: list.users, keyOf: ({ user }) => user, sorting: sortingOf(view.params), below }) : empty(none),
      pager(list),
    );
  },
};

function management(view) {
  const { user, limits, revoked_at, sessions } = view.data.managed;
  const limit = ({ name, period, user: owner }) =>
    limitSetting(
      name,
      `${period ? `Per ${period}` : "In total"}. ${owner ? "This user has a limit of their own." : "The default applies."}`,
      limitForm(view, { user, find: (data) => data.managed?.limits.find((each) => each.name === name) }),
    );
  const removal = ({ label, path, question, text, ...options }) => {
    const key = `${path} ${encodeURIComponent(user)}`;
    const onclick = async () => {
      if (!(await confirmed({ title: question, text, action: label }))) return;
      view.save(key, { write: () => view.api(`users/${path}`, { method: "DELETE", query: { user }, timeoutS: 60 }), ...options });
    };
    return el("div", {}, button(label, onclick, { class: "danger" }), outcome(view, key));
  };
  const revoke = removal({
    label: "Revoke tokens",
    path: "tokens",
    question: `Revoke the tokens of ${user}?`,
    text: "Every token that they have now will stop working. Tokens that are issued later will work.",
    isApplied: (data) => data.managed?.revoked_at > (revoked_at ?? 0),
    done: "Revoked.",
    failed: "Not revoked.",
  });
  const erase = removal({
    label: "Delete data",
    path: "data",
    question: `Delete the data of ${user}?`,
    text: "All their conversations and preferences will be gone for good. Their charges and limits stay.",
    isApplied: (data) => data.managed?.sessions === 0,
    done: "Deleted.",
    failed: "Not deleted.",
  });
  return el(
    "div",
    { key: user, role: "group", "aria-label": `Settings of ${user}` },
    limits.map(limit),
    limitSetting("Access tokens", revoked_at ? `Those issued before ${moment(revoked_at)} are revoked.` : "None has been revoked.", revoke),
    limitSetting("Data", `Stored conversations: ${count(sessions)}.`, erase),
  );
}
