// Short messages in a corner, about what an action did.

import { refresh } from "../api/live.mjs";
import { icon } from "./icons.mjs";
import { observable, useObserved } from "./observable.mjs";
import { tags } from "./tags.mjs";

const { a, button, div, progress, span } = tags;
const MOST = 4;
const notices = observable([]);
const tasks = observable([]);
let made = 0;

const without = (list, id) => list.value.filter((each) => each.id !== id);
const dismiss = (id) => notices.set(without(notices, id));

/**
 * `next` is `{name, href, target}` for a link, or `{name, run}` for a button. A notice with one, or
 * of a failure, stays until it is dismissed.
 */
export function notify(text, { failed = false, next = undefined } = {}) {
  const id = ++made;
  const others = notices.value.filter((notice) => notice.text !== text);
  notices.set([...others, { id, text, failed, next }].slice(-MOST));
  if (!failed && !next) setTimeout(() => dismiss(id), 5000);
}

export const dismissAll = () => notices.set([]);

/** Shows `work(report, signal)` until it ends, with a way to cancel it. `report(text, share)`. */
export async function withProgress(work) {
  const [id, controller] = [++made, new AbortController()];
  const report = (text, share) =>
    tasks.set([...without(tasks, id), { id, text, share, controller }].sort((a, b) => a.id - b.id));
  try {
    return await work(report, controller.signal);
  } finally {
    tasks.set(without(tasks, id));
  }
}

export function cancelAll() {
  for (const { controller } of tasks.value) controller.abort();
}

// The work would end with the page.
addEventListener("beforeunload", (event) => tasks.value.length && event.preventDefault());

/** Runs an action, and reports its failure or the sentence that it gives. */
export async function attempt(action) {
  try {
    const outcome = await action();
    if (typeof outcome === "string") notify(outcome);
  } catch (error) {
    notify(error.message, { failed: true });
  }
  refresh();
}

export const Notices = () =>
  div(
    { class: "notices", role: "status" },
    useObserved(notices).map(noticeRow),
    useObserved(tasks).map(taskRow),
  );

function noticeRow({ id, text, failed, next }) {
  const { name, run, ...link } = next ?? {};
  const onClick = () => {
    dismiss(id);
    run?.();
  };
  return div(
    { key: id, class: `notice ${failed ? "bad" : "good"}`, role: failed ? "alert" : null },
    span(text),
    next && (run ? button({ onClick }, name) : a({ ...link, onClick }, name)),
    button({ class: "quiet", "aria-label": "Dismiss", onClick: () => dismiss(id) }, icon("close")),
  );
}

const taskRow = ({ id, text, share, controller }) =>
  div(
    { key: id, class: "notice info", "aria-live": "off" },
    span(text, progress({ value: share, "aria-label": "Progress" })),
    button({ onClick: () => controller.abort() }, "Cancel"),
  );
