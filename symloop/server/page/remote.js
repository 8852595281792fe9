// Talking to the server. A panel shows what the server last returned, or else an error and Retry: never a guess.

import { button, el, hint } from "./dom.js";

export function client(headers) {
  return async (path, method = "GET", body = undefined) => {
    const options = { method, headers: { ...headers, "content-type": "application/json" }, body: JSON.stringify(body) };
    const response = await fetch(path, options).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.status === 204) return null;
    const answer = await response.json().catch(() => null);
    if (response.ok && answer) return answer;
    const error = new Error(answer?.error?.message ?? `The server answered with status ${response.status}.`);
    throw Object.assign(error, { status: response.status });
  };
}

// `render(data, save)` builds the content. `save(write)` makes a change, then shows what the server has.
export function panel(load, render) {
  const content = el("fieldset", { class: "plain" }, hint("Loading…"));
  const status = el("p", { class: "status", role: "status" });
  let latest = 0;

  async function refresh(focused = document.activeElement?.dataset.key) {
    const mine = ++latest;
    let view;
    try {
      view = render(await load(), save);
    } catch (error) {
      view = el("div", { class: "failed", role: "alert" }, el("p", {}, `Could not load this. ${error.message}`), button("Retry", () => refresh()));
    }
    if (mine !== latest) return;
    content.replaceChildren(...[view].flat().filter((child) => child));
    content.disabled = false;
    if (focused) [...content.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused)?.focus();
  }

  async function save(write) {
    const focused = document.activeElement?.dataset.key;
    content.disabled = true;
    status.textContent = "";
    const failure = await write().then(() => null, (error) => error);
    await refresh(focused);
    status.textContent = failure ? `Not saved. ${failure.message}` : "Saved.";
    status.classList.toggle("bad", Boolean(failure));
  }

  refresh();
  return Object.assign(el("div", {}, content, status), { refresh });
}
