// Choosing the view, and signing in to it. A credential lasts as long as the tab.

import { adminView } from "./admin.js";
import { button, el, hint } from "./dom.js";
import { client } from "./remote.js";
import { userView } from "./user.js";

const VIEWS = {
  user: {
    title: "My caching",
    credential: "Token",
    help: ["Use your identity provider's token, or the one from ", "symloop token USER"],
    header: "x-api-key",
    content: userView,
  },
  admin: {
    title: "Admin",
    credential: "Admin key",
    help: ["The server says where the key is when it starts. It may be in ", "SYMLOOP_ADMIN_KEY"],
    header: "x-admin-key",
    content: adminView,
  },
};

const viewAt = (url) => (new URL(url).hash === "#admin" ? "admin" : "user");

function show(refusal) {
  const name = viewAt(location.href);
  const view = VIEWS[name];
  const credential = sessionStorage.getItem(name);
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  document.title = `${view.title} · symloop`;

  function signOut(reason) {
    if (sessionStorage.getItem(name) !== credential) return;
    sessionStorage.removeItem(name);
    show(reason);
  }

  const request = client({ [view.header]: credential });
  const api = (...call) =>
    request(...call).catch((error) => {
      if (error.status === 401 || error.status === 403) signOut(`That ${view.credential.toLowerCase()} was refused.`);
      throw error;
    });
  const heading = el("div", { class: "heading" }, el("h1", {}, view.title), credential && button("Sign out", () => signOut()));
  document.querySelector("main").replaceChildren(heading, ...(credential ? view.content(api) : [signIn(name, view, refusal)]));
}

function signIn(name, { credential, help }, refusal) {
  const input = el("input", { type: "password", required: true, autocomplete: "off", pattern: "[ -~]+" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(name, input.value.trim());
    show();
  };
  return el(
    "form",
    { class: "card", onsubmit },
    el("div", { class: "row" }, el("label", { class: "field wide" }, el("span", {}, credential), input), el("button", { class: "primary" }, "Sign in")),
    refusal && el("p", { class: "status bad", role: "alert" }, refusal),
    hint(help[0], el("code", {}, help[1]), "."),
  );
}

// Drawing the same view again would wipe what is being typed.
addEventListener("hashchange", ({ oldURL, newURL }) => viewAt(oldURL) !== viewAt(newURL) && show());
show();
