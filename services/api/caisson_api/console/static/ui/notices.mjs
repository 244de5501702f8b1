// Short messages in a corner, about what an action did.

import { refresh } from "../api/live.mjs";
import { icon } from "./icons.mjs";
import { shared, useShared } from "./shared.mjs";
import { tags } from "./tags.mjs";

const { button, div, span } = tags;
const MOST = 4;
const notices = shared([]);
let made = 0;

const dismiss = (id) => notices.set(notices.value.filter((notice) => notice.id !== id));

/** A failure stays until it is dismissed. */
export function notify(text, { failed = false } = {}) {
  const id = ++made;
  const others = notices.value.filter((notice) => notice.text !== text);
  notices.set([...others, { id, text, failed }].slice(-MOST));
  if (!failed) setTimeout(() => dismiss(id), 5000);
}

export const dismissAll = () => notices.set([]);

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

export function Notices() {
  return div(
    { class: "notices", role: "status" },
    useShared(notices).map(({ id, text, failed }) =>
      div(
        { key: id, class: `notice ${failed ? "bad" : "good"}`, role: failed ? "alert" : null },
        span(text),
        button(
          { class: "quiet", "aria-label": "Dismiss", onClick: () => dismiss(id) },
          icon("close"),
        ),
      ),
    ),
  );
}
