// One conversation: its waiting approvals, its messages, and what each model call cost.

import { linkTo } from "./address.js";
import { cachingControls, decided } from "./caching.js";
import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { count, dollarFormat, dollars, moment, words } from "./format.js";
import { outcome } from "./forms.js";
import { button, card, confirmed, empty, figures, hint, row, table } from "./widgets.js";

// An approved tool and the rest of its run can take long, and giving up on the request would stop the run.
const APPROVAL_TIMEOUT_S = 1800;

// The id goes in the query, since a browser would rewrite one such as ".." in a path.
const sessionApi = (api, id, suffix, options = {}) => api(`sessions/-${suffix}`, { ...options, query: { ...options.query, id } });

export const nameOf = (session) => session.title || session.id;

export async function deleteConversation(view, session, { isApplied }) {
  const text = `“${nameOf(session)}” and its messages will be gone for good. What it cost still counts against your budget.`;
  if (!(await confirmed({ title: "Delete this conversation?", text, action: "Delete" }))) return;
  const write = () => sessionApi(view.api, session.id, "", { method: "DELETE" });
  view.save("delete", { write, isApplied, done: `Deleted “${nameOf(session)}”.`, failed: "Not deleted." });
}

export const conversationScreen = {
  title: "Conversation",
  identity: (params) => params.id,

  async load(api, { id }, earlier) {
    const orNone = (error) => (error.status === 404 ? undefined : Promise.reject(error));
    const [session, caching] = await Promise.all([
      sessionApi(api, id, "", { query: { unless_version: earlier?.session?.version } }).catch(orNone),
      sessionApi(api, id, "/prompt-caching"),
    ]);
    const isUnchanged = session === null;
    return { session: caching && (isUnchanged ? earlier.session : session), caching };
  },

  subtitle: () => el("a", { href: linkTo("user") }, "← All conversations"),

  render(view) {
    const { session } = view.data;
    if (!session) return card("Not found", {}, outcome(view, "delete"), empty("You have no such conversation. It may have been deleted."));
    return [summary(view), approvals(view), messages(session), steps(session), preference(view)];
  },
};

function summary(view) {
  const { session } = view.data;
  const remove = () => deleteConversation(view, session, { isApplied: (data) => !data.session });
  return card(
    nameOf(session),
    { tools: button("Delete", remove, { class: "danger" }) },
    hint([session.id, session.agent, `last used ${moment(session.updated_at)}`].filter((part) => part).join(" · ")),
    figures([
      ["Cost", dollars(session.cost_usd)],
      ["Model calls", count(session.steps.length)],
      ["Cache misses", count(session.steps.filter((step) => step.miss).length)],
    ]),
    outcome(view, "delete"),
  );
}

function approvals(view) {
  const { id, approvals } = view.data.session;
  if (!approvals.length && !view.changeTo("approval")) return null;
  const isBusy = view.changeTo("approval")?.state === "saving";
  const decide = (approval, decision) => (event) => {
    if (isBusy || event.detail > 1) return; // A double click must not also answer the approval that comes next.
    view.save("approval", {
      write: () => sessionApi(view.api, id, "/approvals", { method: "POST", body: { decisions: { [approval.id]: decision } }, timeoutS: APPROVAL_TIMEOUT_S }),
      isApplied: (data) => !data.session?.approvals.some((each) => each.id === approval.id),
      busy: "The agent is working…",
      done: `${decision ? "Approved" : "Declined"} ${approval.tool}.`,
      failed: "The run did not finish.",
    });
  };
  const item = (approval) =>
    el(
      "div",
      { key: approval.id, class: "approval" },
      el("p", {}, "The agent asks to run ", el("code", {}, approval.tool), " with these arguments:"),
      el("pre", {}, approval.arguments_text),
      row(
        button("Approve", decide(approval, true), { class: "primary", "aria-disabled": isBusy && "true" }),
        button("Decline", decide(approval, false), { "aria-disabled": isBusy && "true" }),
      ),
    );
  return card("Approval", { kind: approvals.length ? "attention" : "" }, approvals.map(item), outcome(view, "approval"));
}

function messages({ messages }) {
  const item = ({ role, text }) => el("li", { class: role }, el("strong", {}, role === "user" ? "You" : "Agent"), el("p", { dir: "auto" }, text));
  return card("Messages", {}, el("ol", { class: "messages", tabindex: 0, "aria-label": "Messages" }, messages.map(item)));
}

function steps({ steps }) {
  if (!steps.length) return null;
  const format = dollarFormat(steps.map((step) => step.cost_usd));
  const items = steps.map(({ usage, purpose, cost_usd, miss }, index) => {
    const [read, written] = [usage?.cache_read_tokens, usage?.cache_write_tokens];
    const uncached = usage && Math.max(0, usage.input_tokens - (read ?? 0) - (written ?? 0));
    const name = `Call ${index + 1}${{ step: "", refresh: " (keep-alive)" }[purpose] ?? ` (${purpose})`}`;
    return { name, read, written, uncached, cost: usage ? format(cost_usd) : "unknown", miss };
  });
  const bars = items.map(({ name, read, written, uncached, miss }) => ({
    title: `${name}: ${count(read)} read, ${count(written)} written, ${count(uncached)} uncached`,
    values: [read ?? 0, written ?? 0, uncached ?? 0],
    flag: miss,
  }));
  const columns = [
    { name: "Call", cell: ({ name, miss }) => [name, miss && el("small", { class: "bad" }, `Miss: ${words(miss.cause)}; ${miss.detail}`)] },
    { name: "Read", cell: (item) => count(item.read) },
    { name: "Written", cell: (item) => count(item.written) },
    { name: "Uncached", cell: (item) => count(item.uncached) },
    { name: "Cost", cell: (item) => item.cost },
  ];
  return card(
    "Model calls",
    {},
    barChart({
      label: "Prompt tokens of each call",
      series: [["read", "Read from the cache"], ["written", "Written to it"], ["uncached", "Uncached"]],
      bars,
      format: count,
      ends: ["Call 1", bars.length >= 12 ? `Call ${bars.length}` : ""],
      flagName: "Miss",
    }),
    el("details", {}, el("summary", {}, "As a table, with the cause of each miss"), table({ label: "Model calls", columns, items })),
  );
}

function preference(view) {
  const { session, caching } = view.data;
  return card(
    "Caching",
    {},
    hint(`Caching is ${decided(caching)}.`, caching.session_override !== null && ` Inherit means ${decided(caching.inherited)}.`),
    cachingControls(view, {
      read: (data) => ({ enabled: data.caching?.session_override }),
      write: (body) => sessionApi(view.api, session.id, "/prompt-caching", { method: "PUT", body }),
    }),
  );
}
