import { choice } from "./format.mjs";

export const labelsOf = (sandbox) =>
  Object.entries(sandbox.labels)
    .map(([name, value]) => `${name}=${value}`)
    .sort();

/** Whether every word of the query is somewhere in what the list shows of a sandbox. */
export function matches(sandbox, query) {
  const { id, template, scope, worker_id, state } = sandbox;
  const text = [id, template, scope, worker_id, choice(state), ...labelsOf(sandbox)].join("\n");
  const wanted = query.toLowerCase().split(/\s+/);
  return wanted.every((word) => text.toLowerCase().includes(word));
}
