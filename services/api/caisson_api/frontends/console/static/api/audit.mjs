// The server's search of the audit log, kept up to date. It polls, to hold no connection.

import { useMemo } from "hooks";
import { get, sleep, v1 } from "./calls.mjs";
import { refresh, useLive } from "./live.mjs";

const KINDS = ["DNS", "CONNECTION", "REQUEST", "DROPPED"].map((kind) => `AUDIT_KIND_${kind}`);
const MOST_IN_A_PAGE = 1000;
// A call reads only a stretch of the log, and a search with few matches could go on for long.
const CALLS_IN_A_STEP = 10;
const TYPING_MILLISECONDS = 200;

/** Up to `most` records, newest first. `more` says that older ones were left unread. */
async function search(query, most, calls, signal) {
  const found = { records: [], more: true };
  for (let page_token; found.more && found.records.length < most && calls-- > 0;) {
    const page_size = Math.min(most - found.records.length, MOST_IN_A_PAGE);
    const page = await get(v1`/audit/search`, { ...query, page_size, page_token }, signal);
    found.records.push(...page.records);
    found.cursor ??= page.cursor;
    page_token = page.next_page_token;
    found.more = Boolean(page_token);
  }
  return found;
}

/**
 * As `useLive`, of `merge(known, found, most)`, where `found` is what is newer than `known`. Its
 * `restart()` forgets what is known, and `further()` also reads `step` more records.
 */
export function useTraffic(query, step, merge) {
  const state = useMemo(() => ({ now: { steps: 1 } }), [JSON.stringify(query)]);
  async function load(signal) {
    const before = state.now;
    const { steps, cursor } = before;
    if (query.text && !cursor) await sleep(TYPING_MILLISECONDS);
    const wanted = { ...query, kinds: KINDS, after: cursor };
    const found = await search(wanted, steps * step, steps * CALLS_IN_A_STEP, signal);
    const known = merge(before.known, found, steps * step);
    if (state.now === before) state.now = { steps, known, cursor: found.cursor };
    return known;
  }
  const restart = (more) => {
    state.now = { steps: state.now.steps + more };
    refresh();
  };
  const live = useLive(load, [query], { every: 1000 });
  return { ...live, restart: () => restart(0), further: () => restart(1) };
}
