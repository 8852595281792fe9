// The admin's list of uncertain charges, and the two ways to reconcile them.

import { offsetOf } from "./address.js";
import { el } from "./dom.js";
import { counted, dollarFormat, dollars, moment, words } from "./format.js";
import { outcome, textForm, typedDollars } from "./forms.js";
import { card, empty, figures, hint, loadPage, pager, table } from "./widgets.js";

const PAGE_SIZE = 10;
const REASONS = {
  process_died: "The server stopped during the call.",
  CancelledError: "The request was stopped, and the end of its reply never came.",
  receipt_expired: "The results of a batch were never collected.",
  no_price: "The provider used a model that has no known price.",
  timeout: "The provider did not answer in time.",
  connection: "The connection broke during the call.",
  no_usage: "The provider answered without saying what it used.",
};

function billedDollars(typed) {
  const usd = typedDollars(typed);
  if (usd === null) throw Object.assign(new Error("Give what the provider billed, or 0 if it billed nothing."), { field: "usd" });
  return usd;
}

export const uncertainScreen = {
  title: "Uncertain",

  load: (api, params) => loadPage(api, "uncertain", { offset: offsetOf(params, PAGE_SIZE), pageSize: PAGE_SIZE }),

  render: (view) => [charges(view), (view.data.total > 0 || view.changeTo("invoice")) && invoice(view)],
};

function charges(view) {
  const { holds, total, total_usd } = view.data;
  const format = dollarFormat(holds.map((hold) => hold.usd));
  const form = (hold) =>
    textForm(view, {
      key: `hold ${hold.id}`,
      label: `Reconcile the charge of ${moment(hold.reserved_at)}`,
      fields: [{ name: "usd", label: "Billed, in dollars", attributes: { inputmode: "decimal", placeholder: "Billed $" } }],
      submit: "Reconcile",
      change(typed) {
        const usd = billedDollars(typed.usd);
        view.lastChangedRow = `hold ${hold.id}`;
        return {
          write: () => view.api(`holds/${encodeURIComponent(hold.id)}/reconcile`, { method: "POST", body: { usd } }),
          isApplied: (data) => !data.holds.some((each) => each.id === hold.id),
          done: `Reconciled at ${dollars(usd)}.`,
        };
      },
    });
  const columns = [
    { name: "What happened", cell: ({ reason, model, reserved_at }) => [REASONS[reason] ?? `The cost was not confirmed (${words(reason || "cause unknown")}).`, el("small", {}, `${moment(reserved_at)} · ${model}`)] },
    { name: "User", isText: true, cell: (hold) => hold.user || "No user" },
    { name: "Charged", cell: (hold) => format(hold.usd) },
    { name: "Reconcile", isAction: true, cell: form },
  ];
  // A reconciled charge leaves the list, so its outcome is shown above the list.
  const hasLeft = view.lastChangedRow && !holds.some((hold) => `hold ${hold.id}` === view.lastChangedRow);
  return card(
    "Uncertain charges",
    {},
    hint(
      "When a call breaks off, the provider may bill it without telling us the cost. It then counts against its budgets at the most that it could have cost. ",
      "Find the real cost in the provider's console and enter it here. That amount becomes spent, and the rest returns to the budgets.",
    ),
    figures([["Charged for now", dollars(total_usd), counted(total, "call")]]),
    hasLeft && outcome(view, view.lastChangedRow),
    total ? table({ label: "Uncertain charges", columns, items: holds, keyOf: (hold) => hold.id }) : empty("There is nothing to reconcile."),
    pager(view.data),
  );
}

function invoice(view) {
  const { models, total } = view.data;
  const today = new Date().toISOString().slice(0, 10);
  const date = (name, label, value) => ({ name, label, value, attributes: { type: "date", required: true } });
  return card(
    "Reconcile against an invoice",
    {},
    hint("Give the provider's whole figure for one model on these UTC days. What the settled calls do not explain is shared among the uncertain ones, in proportion to their size."),
    textForm(view, {
      key: "invoice",
      label: "Reconcile against an invoice",
      fields: [
        { name: "model", label: "Model", value: models[0], options: models },
        date("since", "From", view.data.since ?? today),
        date("until", "Through", today),
        { name: "usd", label: "Invoice, in dollars", attributes: { inputmode: "decimal" } },
      ],
      submit: "Reconcile all",
      change(typed) {
        const body = { ...typed, usd: billedDollars(typed.usd) };
        return { write: () => view.api("uncertain/reconcile", { method: "POST", body, timeoutS: 60 }), isApplied: (data) => data.total < total, done: `The ledger now agrees with the invoice's ${dollars(body.usd)}.` };
      },
    }),
  );
}
