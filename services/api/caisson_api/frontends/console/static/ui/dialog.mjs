// One modal form at a time.

import { useLayoutEffect, useRef, useState } from "hooks";
import { randomName } from "../api/calls.mjs";
import { refresh } from "../api/live.mjs";
import { notify } from "./notices.mjs";
import { go } from "./route.mjs";
import { observable, useObserved } from "./observable.mjs";
import { h, tags } from "./tags.mjs";

const { button, dialog, div, footer, form, h2, input, label, option, p, select, small, span } =
  tags;
const asked = observable(null);
let made = 0;

/**
 * Opens `{title, text, body, verb, danger, submit}`. `submit(values, report, key)` gets the fields
 * by name, a way to report progress, and an idempotency key that is the same for the same values.
 * It may give a sentence to show, or `{text, next}` with a link to follow. If it throws, the form
 * stays.
 */
export const ask = (question) => asked.set({ ...question, key: ++made });

export const isAsking = () => Boolean(asked.value);

export const dropDialog = () => asked.set(null);

/** With `options`, which are pairs of a value and its text, it is a list to choose from. */
export function field(name, title, properties) {
  const { hint, options, value, ...rest } = properties ?? {};
  const shared = { name, "aria-describedby": hint && `${name}-hint`, ...rest };
  const control = options
    ? select(
        shared,
        options.map(([each, text]) => option({ value: each, selected: each === value }, text)),
      )
    : input({ autocomplete: "off", spellcheck: false, defaultValue: value, ...shared });
  return div(
    { class: `field ${rest.type ?? ""}` },
    label(span(title), control),
    hint && small({ id: `${name}-hint` }, hint),
  );
}

export const sideBySide = (...fields) => div({ class: "side-by-side" }, ...fields);

export function Dialogs() {
  const question = useObserved(asked);
  return question && h(Dialog, { key: question.key, question });
}

/** @typedef {{busy?: boolean, progress?: string, problem?: string}} Status */
function Dialog({ question }) {
  const { title, text, body, verb, danger, submit } = question;
  const element = useRef(null);
  const [{ busy, progress, problem }, setState] = useState(/** @type {Status} */ ({}));
  const keys = useRef(new Map()).current;
  useLayoutEffect(() => element.current.showModal(), []);

  async function onSubmit(event) {
    event.preventDefault();
    if (busy) return;
    const values = Object.fromEntries(new FormData(event.target));
    const same = JSON.stringify(values);
    if (!keys.has(same)) keys.set(same, randomName());
    setState({ busy: true });
    try {
      const report = (progress) => setState({ busy: true, progress });
      const outcome = await submit(values, report, keys.get(same));
      const { text, next } = typeof outcome === "string" ? { text: outcome } : (outcome ?? {});
      // Someone who has closed it may be typing elsewhere by now.
      const awaited = element.current?.open;
      element.current?.close();
      if (awaited && next) go(next.href, next.target);
      if (text) notify(text, awaited ? {} : { next });
    } catch (error) {
      if (element.current?.open) setState({ problem: error.message });
      else notify(error.message, { failed: true });
    }
    refresh();
  }

  const onClose = () => asked.value === question && dropDialog();
  return dialog(
    { ref: element, "aria-labelledby": "dialog-title", onClose },
    form(
      { onSubmit },
      h2({ id: "dialog-title" }, title),
      text && p({ class: "muted" }, text),
      body,
      progress && p({ class: "progress", role: "status" }, progress),
      problem && p({ class: "banner bad", role: "alert" }, problem),
      footer(
        button(
          { type: "button", onClick: () => element.current.close() },
          submit && !busy ? "Cancel" : "Close",
        ),
        submit && button({ class: danger ? "danger" : "primary", "aria-busy": busy }, verb),
      ),
    ),
  );
}
