// A user's view: their preference, their budget and their conversations.

import { barChart } from "./chart.js";
import { balances, cachingSwitch, decided, tuning } from "./controls.js";
import { button, card, count, dollars, el, figures, hint, moment, table, words } from "./dom.js";
import { panel } from "./remote.js";

const PAGE_SIZE = 10;

export function userView(api) {
  const switches = new Set();
  // What a conversation inherits changes with the user's preference.
  const refreshSwitches = () => switches.forEach((each) => (each.isConnected ? each.refresh() : switches.delete(each)));
  return [
    card("Your preference", preference(api, refreshSwitches)),
    card("Your budget", panel(() => api("api/user/budgets"), (found) => balances(found.balances))),
    card("Conversations", conversations(api, switches)),
  ];
}

function preference(api, onSaved) {
  const path = "api/user/settings";
  return panel(
    () => api(path),
    (own, save) => {
      const change = (fields) => save(() => api(path, "PUT", fields)).then(onSaved);
      const tuned = { strategy: own.prompt_caching_strategy, ttl: own.prompt_caching_ttl };
      return [
        hint("Signed in as ", el("strong", {}, own.user), "."),
        el(
          "div",
          { class: "row" },
          cachingSwitch("user", "Prompt caching", own.prompt_caching_enabled, (enabled) => change({ enabled })),
          tuning(tuned, own.strategies, "Inherit", change),
        ),
        hint(`Inherit means ${decided(own.inherited)}.`),
      ];
    },
  );
}

function conversations(api, switches) {
  let offset = 0;
  const turnPage = (by) => {
    offset += by;
    list.refresh();
  };
  const list = panel(
    () => api(`api/sessions?limit=${PAGE_SIZE}&offset=${offset}`),
    ({ sessions, has_more }) => [
      sessions.length
        ? el("ul", { class: "conversations" }, sessions.map((session) => conversation(api, session, switches)))
        : hint("None yet. A request with an X-Session-Id header starts one."),
      el("div", { class: "row" }, offset > 0 && button("Newer", () => turnPage(-PAGE_SIZE)), has_more && button("Older", () => turnPage(PAGE_SIZE))),
    ],
  );
  return list;
}

function conversation(api, { id, agent, updated_at }, switches) {
  const path = `api/sessions/${encodeURIComponent(id)}`;
  const caching = panel(
    () => api(`${path}/prompt-caching`),
    (own, save) => {
      if (!own) return hint("This conversation has been deleted.");
      const change = (enabled) => save(() => api(`${path}/prompt-caching`, "PUT", { enabled }));
      const inherits = own.session_override === null;
      return [
        cachingSwitch(`session ${id}`, `Prompt caching for ${id}`, own.session_override, change),
        hint(`Caching is ${decided(own)}.`, !inherits && ` Inherit means ${decided(own.inherited)}.`),
      ];
    },
  );
  switches.add(caching);
  const body = el("div");
  const ontoggle = ({ target }) => target.open && body.replaceChildren(panel(() => api(path), details));
  return el(
    "li",
    { "aria-label": id },
    el("div", {}, el("h3", {}, id), hint(`${agent} · ${moment(updated_at)}`)),
    caching,
    el("details", { ontoggle }, el("summary", {}, "Steps and messages"), body),
  );
}

function details({ steps, messages, cost_usd, approvals }) {
  const rows = steps.map(({ usage, purpose, cost_usd, miss }, index) => {
    const [read, written] = [usage?.cache_read_tokens, usage?.cache_write_tokens];
    const uncached = usage && Math.max(0, usage.input_tokens - (read ?? 0) - (written ?? 0));
    const name = `Step ${index + 1}${purpose === "step" ? "" : ` (${purpose})`}`;
    return { name, tokens: [read, written, uncached], cost: usage ? dollars(cost_usd) : "unknown", miss };
  });
  const missed = rows.filter((row) => row.miss);
  const bars = rows.map(({ name, tokens, miss }) => ({
    title: `${name}: ${count(tokens[0])} read, ${count(tokens[1])} written, ${count(tokens[2])} uncached`,
    values: tokens.map((value) => value ?? 0),
    flag: miss,
  }));
  return [
    figures({ Cost: dollars(cost_usd), Steps: count(steps.length), Misses: count(missed.length) }),
    bars.length > 0 &&
      barChart({
        label: "Prompt tokens at each step",
        series: [["read", "Read"], ["written", "Written"], ["uncached", "Uncached"]],
        bars,
        format: count,
        ends: ["Step 1", bars.length >= 12 ? `Step ${bars.length}` : ""],
        flagName: "Miss",
      }),
    el("ul", { class: "hint misses" }, missed.map(({ name, miss }) => el("li", { class: "key miss" }, `${name}: ${words(miss.cause)}; ${miss.detail}`))),
    el(
      "details",
      {},
      el("summary", {}, "As a table"),
      table(["Step", "Read", "Written", "Uncached", "Cost"], rows.map((row) => [row.name, ...row.tokens.map(count), row.cost])),
    ),
    el(
      "ol",
      { class: "messages", tabindex: 0, "aria-label": "Messages" },
      messages.map(({ role, text }) => el("li", { class: role }, el("strong", {}, role === "user" ? "You" : "Agent"), el("p", { dir: "auto" }, text))),
    ),
    approvals.length > 0 && hint(`Waiting for approval to run ${approvals.map((each) => each.tool).join(", ")}.`),
  ];
}
