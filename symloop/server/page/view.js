// One open screen: what the server last said, what is being typed, and what has become of each change.
//
// A screen's data is loaded as a whole and replaced as a whole, so its figures agree with each other. A control shows
// the server's value, except while a change to it is on its way.

import { request } from "./remote.js";

export class View {
  data = null;
  params = null; // Those that `data` was loaded for.
  loadedAt = null;
  failure = null;
  drafts = new Map(); // Text that is typed and not saved, by the field's id.
  lastChangedRow = null; // The key of the latest change that takes a row out of its list.
  #changes = new Map(); // The latest change to each control, by its key.
  #latestLoad = null;
  #wantedParams = {};

  constructor({ screen, headers, onChange, onRefused }) {
    Object.assign(this, { screen, headers, draw: onChange, onRefused });
  }

  api = (path, options) =>
    request(path, { ...options, headers: this.headers }).catch((error) => {
      if (error.status === 401 || error.status === 403) this.onRefused(error);
      throw error;
    });

  get isLoading() {
    return this.#latestLoad !== null;
  }

  // Load the screen's data. When loads overlap the last one counts, and the others wait for it.
  load(params = this.#wantedParams) {
    this.#wantedParams = params;
    const finish = (outcome) => {
      if (this.#latestLoad !== mine) return this.#latestLoad;
      this.#latestLoad = null;
      Object.assign(this, outcome);
      if (!this.failure) this.#checkUnconfirmed();
      this.draw();
    };
    const mine = this.screen.load(this.api, params, this.data).then(
      (data) => finish({ data, params, loadedAt: new Date(), failure: null }),
      (failure) => finish({ failure }),
    );
    return (this.#latestLoad = mine);
  }

  // The value to show in a control: the one being saved, or else the server's.
  shown(key, serverValue) {
    const change = this.#changes.get(key);
    return change?.state === "saving" ? change.value : serverValue;
  }

  // What has become of a control's latest change: its `state`, and the server's `error` if it refused.
  changeTo = (key) => this.#changes.get(key);

  // Show an error beside a control without asking the server.
  refuse(key, error) {
    this.#changes.set(key, { state: "refused", failed: "Not saved.", error, sent: this.changeTo(key)?.sent });
    this.draw();
  }

  forget(key) {
    if (this.changeTo(key)?.state !== "saving") this.#changes.delete(key);
  }

  // Make a change. Changes to one control are sent in order, and one that is overtaken while it waits is skipped.
  // If no answer comes, `isApplied(data)` tells from later loads whether it was made. `onSaved` runs once it was.
  async save(key, { value, write, isApplied, onSaved, busy = "Saving…", done = "Saved.", failed = "Not saved." }) {
    const earlier = this.#changes.get(key)?.sent;
    const change = { state: "saving", value, isApplied, onSaved, busy, done, failed };
    const isLatest = () => this.#changes.get(key) === change;
    this.#changes.set(key, change);
    change.sent = Promise.resolve(earlier)
      .then(() => isLatest() && write())
      .then(() => null, (error) => error);
    this.draw();
    change.error = await change.sent;
    if (!isLatest()) return;
    if (change.error && !change.error.isRefusal) {
      Object.assign(change, { state: "unconfirmed", wasUnanswered: true });
      this.failure = change.error;
      this.load();
    } else {
      await this.load();
      change.state = change.error ? "refused" : "saved";
      if (!change.error) onSaved?.();
    }
    this.draw();
  }

  // A server that was only paused may make a change late, so this is asked again after every load.
  #checkUnconfirmed() {
    for (const change of this.#changes.values()) {
      if (!change.wasUnanswered || change.state === "saved") continue;
      change.state = change.isApplied(this.data) ? "saved" : "lost";
      if (change.state === "saved") change.onSaved?.();
    }
  }
}
