// The view is in the URL, as in #admin/users?q=raj&page=2, so that it can be reloaded, shared and gone back to.

import { queryString } from "./remote.js";

export function currentAddress() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return { path, params: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export const linkTo = (path, params = {}) => `#${path}${queryString(params)}`;

// A link to this screen with some parameters changed.
export function linkWith(changes) {
  const { path, params } = currentAddress();
  return linkTo(path || "user", { ...params, ...changes });
}

// The zero-based position of the first row of the page that the URL names.
export const offsetOf = ({ page }, pageSize) => (Math.min(Math.max(1, Number.parseInt(page) || 1), 1e6) - 1) * pageSize;
