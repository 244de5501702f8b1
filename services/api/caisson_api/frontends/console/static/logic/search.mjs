import { choice } from "./format.mjs";

export const labelsOf = (sandbox) =>
  Object.entries(sandbox.labels)
    .map(([name, value]) => `${name}=${value}`)
    .sort();

/**
 * A test of text for each word of the query. `name=value` and "quoted text" must be the whole text,
 * unless they end in `*` or `=`. Any other word may be a part of it.
 */
function tests(query) {
  return [...query.toLowerCase().matchAll(/"([^"]*)"|\S+/g)].map(([word, quoted]) => {
    const wanted = quoted ?? word;
    if (/[*=]$/.test(wanted)) return (text) => text.startsWith(wanted.replace(/\*$/, ""));
    if (quoted !== undefined || wanted.includes("=")) return (text) => text === wanted;
    return (text) => text.includes(wanted);
  });
}

export function matches(sandbox, query) {
  const { id, template, template_name, scope, worker_id, state } = sandbox;
  const texts = [id, template, template_name, scope, worker_id, choice(state)];
  const all = [...texts, ...labelsOf(sandbox)].map((text) => text.toLowerCase());
  return tests(query).every((test) => all.some(test));
}

/** Its labels, beginning with those that the query found. */
export function labelsFor(sandbox, query) {
  const wanted = tests(query);
  const found = (label) => wanted.some((test) => test(label.toLowerCase()));
  return labelsOf(sandbox).sort((a, b) => Number(found(b)) - Number(found(a)));
}
