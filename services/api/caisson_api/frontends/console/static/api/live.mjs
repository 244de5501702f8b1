// Keeps what a page shows up to date.

import { useEffect, useState } from "hooks";
import { shared, useShared } from "../ui/shared.mjs";
import { pause, stream, v1 } from "./calls.mjs";

const POLL_MILLISECONDS = 3000;
const LEAST_GAP_MILLISECONDS = 300;

const changes = shared(0);
export const inView = shared(!document.hidden);
const inFront = shared(document.hasFocus());

/** Has every page ask again now. */
export const refresh = () => changes.set(changes.value + 1);

document.addEventListener("visibilitychange", () => inView.set(!document.hidden));
inView.watch(refresh);
// No event says that focus has left a frame for another window.
setInterval(() => inFront.set(document.hasFocus()), 1000);

/** Runs `task(signal)` while the component lasts, and afresh when an input changes. */
export function useTask(task, inputs) {
  useEffect(() => {
    const controller = new AbortController();
    task(controller.signal).catch((error) => controller.signal.aborted || reportError(error));
    return () => controller.abort();
  }, inputs);
}

/**
 * `{data, error}` from `load(signal)`, which is called again after `every` milliseconds and at each
 * change of `on`, but not while the tab is hidden.
 */
export function useLive(load, inputs, { every = POLL_MILLISECONDS, on = changes } = {}) {
  const identity = JSON.stringify(inputs);
  const [state, setState] = useState({});
  useTask(
    async (signal) => {
      for (let data; !signal.aborted;) {
        const seen = on.value;
        let error;
        try {
          data = await load(signal);
        } catch (thrown) {
          error = thrown;
        }
        if (!signal.aborted) setState({ identity, data, error });
        await pause(LEAST_GAP_MILLISECONDS);
        if (on.value === seen) await on.next(every - LEAST_GAP_MILLISECONDS);
        while (!inView.value) await inView.next(Infinity);
      }
    },
    [identity],
  );
  return state.identity === identity ? state : {};
}

/**
 * Refreshes at each lifecycle event. A browser has six connections to a host for all of its tabs,
 * so only the one in front holds this stream. The others have their polls.
 */
export function useEvents() {
  const wanted = useShared(inFront);
  useTask(
    async (signal) => {
      while (wanted && !signal.aborted) {
        try {
          const events = stream("GET", v1`/events`, { query: { follow: true }, signal });
          for await (const _ of events) refresh();
        } catch {
          // The polls report an outage.
        }
        await pause(POLL_MILLISECONDS);
      }
    },
    [wanted],
  );
}
