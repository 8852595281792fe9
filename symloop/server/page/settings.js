// The admin's settings: the limits that apply to everyone, and the global caching default.

import { limitForm, limitSetting, scopeOf } from "./budgets.js";
import { cachingControls } from "./caching.js";
import { card, hint } from "./widgets.js";

export const settingsScreen = {
  title: "Settings",

  async load(api) {
    const [{ limits }, caching] = await Promise.all([api("limits"), api("settings/prompt-caching")]);
    return { limits, caching };
  },

  render: (view) => [limits(view), globalDefault(view)],
};

function limits(view) {
  const setting = (limit) =>
    limitSetting(limit.name, `For ${scopeOf(limit)}.`, limitForm(view, { find: (data) => data.limits.find((each) => each.name === limit.name) }));
  return card("Limits", {}, hint("A call is made only if the most that it could cost fits every limit. One user's own limit is set under Users."), view.data.limits.map(setting));
}

const globalDefault = (view) =>
  card(
    "Global default",
    {},
    hint("This caching preference applies wherever a request, its conversation and its user have not chosen."),
    cachingControls(view, {
      read: (data) => data.caching,
      write: (body) => view.api("settings/prompt-caching", { method: "PUT", body }),
      offered: view.data.caching,
      unset: "Per agent",
      canInherit: false,
    }),
  );
