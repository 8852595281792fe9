// The frame of the page: choosing the screen, signing in, and keeping the figures fresh.

import { currentAddress, linkTo } from "./address.js";
import { conversationScreen } from "./conversation.js";
import { drawInto, el } from "./dom.js";
import { overviewScreen } from "./overview.js";
import { request } from "./remote.js";
import { settingsScreen } from "./settings.js";
import { uncertainScreen } from "./uncertain.js";
import { usageScreen } from "./usage.js";
import { usersScreen } from "./users.js";
import { View } from "./view.js";
import { button, hint } from "./widgets.js";

const REFRESH_EVERY_MS = 5000;

const SCREENS = new Map([
  ["user", usageScreen],
  ["user/conversation", conversationScreen],
  ["admin", overviewScreen],
  ["admin/users", usersScreen],
  ["admin/uncertain", uncertainScreen],
  ["admin/settings", settingsScreen],
]);

// Each role's credential is kept under its name, for as long as the tab is open.
const ROLES = {
  user: {
    title: "My usage",
    credential: "Token",
    header: "x-api-key",
    help: ["Use your identity provider's token, or the one from ", "symloop token USER"],
    explain: (error) => error.message,
  },
  admin: {
    title: "Admin",
    credential: "Admin key",
    header: "x-admin-key",
    help: ["The server says where the key is when it starts. It may be in ", "SYMLOOP_ADMIN_KEY"],
    explain: () => "That is not this server's admin key.",
  },
};

const main = document.querySelector("main");
let path, role, view, viewIdentity, refusal, about;

function show() {
  const { params, path: wanted } = currentAddress();
  path = SCREENS.has(wanted) ? wanted : "user";
  const [screen, newRole] = [SCREENS.get(path), path.split("/")[0]];
  if (newRole !== role) refusal = null;
  role = newRole;
  const credential = sessionStorage.getItem(role);
  // The same screen with other parameters keeps its view, and with it what is being typed.
  const identity = JSON.stringify([path, credential, screen.identity?.(params)]);
  if (identity !== viewIdentity) {
    const onRefused = (error) => viewIdentity === identity && signOut(ROLES[role].explain(error));
    view = credential && new View({ screen, headers: { [ROLES[role].header]: credential }, onChange: draw, onRefused });
    viewIdentity = identity;
  }
  view?.load(params);
  if (!about) request("about").then((found) => (document.querySelector(".simulated").hidden = !(about = found).simulated), () => {});
  draw();
}

function signOut(reason) {
  sessionStorage.removeItem(role);
  refusal = reason;
  show();
  main.querySelector("input").focus();
}

function draw() {
  const title = view ? view.screen.title : ROLES[role].title;
  document.title = `${title} · symloop`;
  for (const link of document.querySelectorAll(".top nav a")) link.ariaCurrent = link.hash === `#${role}` ? "page" : null;
  const subtitle = view?.data && view.screen.subtitle?.(view.data);
  const heading = el("div", {}, el("h1", { tabindex: -1 }, role === "admin" ? "Admin" : title), subtitle && hint(subtitle));
  drawInto(main, [
    el("div", { key: "heading", class: "heading" }, heading, view && button("Sign out", () => signOut())),
    view ? [role === "admin" && adminTabs(), failureBanner(), screenContent()] : signInForm(),
  ]);
}

function adminTabs() {
  const tab = ([to, { title }]) => el("a", { href: linkTo(to), "aria-current": to === path && "page" }, title);
  return el("nav", { class: "tabs", "aria-label": "Admin" }, [...SCREENS].filter(([to]) => to.startsWith("admin")).map(tab));
}

function failureBanner() {
  if (!view.failure) return null;
  const age = view.loadedAt && ` What you see is from ${view.loadedAt.toLocaleTimeString()}.`;
  return el("div", { key: "failure", class: "failure" }, el("p", { role: "alert" }, view.failure.message, age), button("Retry", show));
}

function screenContent() {
  const content = view.data ? view.screen.render(view) : !view.failure && hint("Loading…");
  return el("div", { key: viewIdentity, class: "screen" }, content);
}

function signInForm() {
  const { credential, help } = ROLES[role];
  const onsubmit = (event) => {
    event.preventDefault();
    const typed = event.target.elements[0].value.trim();
    refusal = /^[ -~]+$/.test(typed) ? null : `That cannot be the ${credential.toLowerCase()}: it is empty, or has a character that is not ASCII.`;
    if (!refusal) sessionStorage.setItem(role, typed);
    show();
  };
  const input = el("input", { type: "password", required: true, autocomplete: "off", "aria-describedby": "refusal", "aria-invalid": refusal && "true" });
  return el(
    "form",
    { key: role, class: "card sign-in", onsubmit },
    el("div", { class: "row" }, el("label", { class: "field wide" }, el("span", {}, credential), input), el("button", { class: "primary" }, "Sign in")),
    refusal && el("p", { id: "refusal", class: "outcome refused", role: "alert" }, refusal),
    hint(help[0], el("code", {}, help[1]), "."),
  );
}

function refresh() {
  if (view && !view.isLoading && !document.hidden) view.load();
}

addEventListener("hashchange", show);
addEventListener("focus", refresh);
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, REFRESH_EVERY_MS);
show();
