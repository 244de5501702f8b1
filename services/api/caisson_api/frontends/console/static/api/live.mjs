// Keeps what a page shows up to date.

import { useEffect, useState } from "hooks";
import { observable, useObserved } from "../ui/observable.mjs";
import { sleep, stream, v1 } from "./calls.mjs";

const POLL_MILLISECONDS = 3000;
const LEAST_GAP_MILLISECONDS = 300;

const changes = observable(0);
export const inView = observable(!document.hidden);
const inFront = observable(document.hasFocus());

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
  const [state, setState] = useState({ identity: "", data: undefined, error: undefined });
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
        await sleep(LEAST_GAP_MILLISECONDS);
        if (on.value === seen) await on.next(every - LEAST_GAP_MILLISECONDS);
        while (!inView.value) await inView.next(Infinity);
      }
    },
    [identity],
  );
  return state.identity === identity ? state : { data: undefined, error: undefined };
}

/**
 * Refreshes at each lifecycle event. A browser has six connections to a host for all of its tabs,
 * so only the one in front holds this stream. The others have their polls.
 */
export function useEvents() {
  const wanted = useObserved(inFront);
  useTask(
    async (signal) => {
      while (wanted && !signal.aborted) {
        try {
          const events = stream("GET", v1`/events`, { query: { follow: true }, signal });
          for await (const _ of events) refresh();
        } catch {
          // The polls report an outage.
        }
        await sleep(POLL_MILLISECONDS);
      }
    },
    [wanted],
  );
}
