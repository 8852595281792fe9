// Controls that change something on the server, each with its outcome beside it.

import { el } from "./dom.js";

// The line that says what became of the change under `key`. `otherwise` is shown while there is none.
export function outcome(view, key, otherwise = "") {
  const { state, busy, done, failed, error } = view.changeTo(key) ?? {};
  const text = {
    saving: busy,
    saved: done,
    refused: `${failed} ${error?.message}`,
    unconfirmed: "Not confirmed yet.",
    lost: `${failed} ${error?.status ? error.message : "The server did not make the change."}`,
  }[state];
  return el("p", { id: `${key} outcome`.replaceAll(" ", "-"), class: `outcome ${state ?? ""}`, role: "status" }, text ?? otherwise);
}

// A form of text fields. What is typed stays until it has been saved, whatever else happens on the page.
// A field has a `name`, a `label`, the server's `value`, and perhaps `options` to choose from. `change(typed)` gives
// the options of `view.save`, or throws an error for a value that cannot be sent.
export function textForm(view, { key, label, fields, submit = "Save", change, extra }) {
  const draftKey = (field) => `${key} ${field.name}`;
  const text = (field) => view.drafts.get(draftKey(field)) ?? String(field.value ?? "");
  const status = outcome(view, key, fields.some((field) => text(field) !== String(field.value ?? "")) ? "Not saved yet." : "");
  const input = (field) => {
    const oninput = ({ target }) => {
      view.drafts.set(draftKey(field), target.value);
      view.forget(key);
      view.draw();
    };
    const isInvalid = view.changeTo(key)?.state === "refused" && (view.changeTo(key).error.field ?? field.name) === field.name;
    const attributes = { value: text(field), oninput, autocomplete: "off", "aria-describedby": status.key, "aria-invalid": isInvalid && "true" };
    const options = field.options?.map((value) => el("option", { key: value, value }, value));
    return el("label", { class: "field" }, el("span", {}, field.label), el(options ? "select" : "input", { ...attributes, ...field.attributes }, options));
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const typed = Object.fromEntries(fields.map((field) => [field.name, text(field)]));
    const onSaved = () => fields.forEach((field) => text(field) === typed[field.name] && view.drafts.delete(draftKey(field)));
    try {
      view.save(key, { ...change(typed), onSaved });
    } catch (error) {
      view.refuse(key, error);
    }
  };
  const discardDrafts = () => fields.forEach((field) => view.drafts.delete(draftKey(field)));
  const controls = el("div", { class: "row" }, fields.map(input), el("button", { class: "primary" }, submit), extra?.(discardDrafts));
  return el("form", { key, "aria-label": label, onsubmit }, controls, status);
}

// A number as people type it, such as "$1,200.50", as plain digits. An empty field is null. "1,5" is refused, since it
// could be either of two amounts.
function plainNumber(typed, { field, pattern, example }) {
  const text = typed.trim().replace(/^\$\s*/, "");
  if (!text) return null;
  if (!pattern.test(text)) throw Object.assign(new Error(`“${typed.trim()}” is not an amount. Write it like ${example}.`), { field });
  return text.replaceAll(",", "");
}

export const typedDollars = (typed) => plainNumber(typed, { field: "usd", pattern: /^(?=.*\d)(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?$/, example: "12.50" });

export function typedTokens(typed) {
  const digits = plainNumber(typed, { field: "tokens", pattern: /^(\d{1,15}|[1-9]\d{0,2}(,\d{3}){1,4})$/, example: "500,000" });
  return digits && Number(digits);
}
