// Sending files and folders to a sandbox. An item is `{name, file}`, or `{name}` for a folder, or
// `{name, problem}` for what the browser could not read. Its name may be a relative path.

import { call, putFile, v1 } from "../api/calls.mjs";
import { bytes, count, firstFew } from "../logic/format.mjs";
import { join } from "../logic/paths.mjs";
import { ask, isAsking } from "../ui/dialog.mjs";
import { notify, withProgress } from "../ui/notices.mjs";
import { stillHere } from "../ui/route.mjs";
import { rereadFiles } from "./files.mjs";

const UNREADABLE = "The browser could not read it.";

export const chosen = (files) => [...files].map((file) => ({ name: file.name, file }));

/** Call it during the event, since the browser empties the transfer afterwards. */
export function dropped({ items }) {
  const found = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry ? walk(entry, entry.name) : chosen([item.getAsFile()]);
    });
  return Promise.all(found).then((lists) => lists.flat());
}

async function walk(entry, name) {
  try {
    if (entry.isFile) return [{ name, file: await new Promise((...ends) => entry.file(...ends)) }];
    const [reader, found] = [entry.createReader(), [[{ name }]]];
    const read = () => new Promise((...ends) => reader.readEntries(...ends));
    for (let some = await read(); some.length; some = await read()) {
      for (const each of some) found.push(await walk(each, `${name}/${each.name}`));
    }
    return found.flat();
  } catch {
    return [{ name, problem: UNREADABLE }];
  }
}

/** Tries every item, and says what came of each. A file is replaced only after asking. */
export async function upload(id, folder, items, replace = false) {
  const here = stillHere();
  const method = replace ? undefined : "WRITE_METHOD_EXCLUSIVE";
  const { sent, taken, failed, cancelled } = await withProgress((report, signal) =>
    sendAll(id, folder, items, { method, report, signal }),
  );
  rereadFiles();
  const done = `Uploaded ${count(sent, "file")}.`;
  if (failed.length) {
    notify(`${done} ${failed.length} failed. ${firstFew(failed, " ")}`, { failed: true });
  } else if (cancelled) notify(`Cancelled. ${done}`);
  else if (sent || !taken.length) notify(done);
  if (!taken.length || cancelled) return;
  const text = `${folder} already has ${firstFew(taken.map(({ name }) => name))}.`;
  const run = () =>
    ask({
      title: `Replace ${count(taken.length, "file")}?`,
      text,
      verb: "Replace",
      danger: true,
      submit: () => void upload(id, folder, taken, true),
    });
  if (here() && !isAsking()) run();
  else notify(text, { failed: true, next: { name: "Replace…", run } });
}

async function sendAll(id, folder, items, { method, report, signal }) {
  const outcome = { sent: 0, taken: [], failed: [] };
  const total = items.reduce((sum, { file }) => sum + (file?.size ?? 0), 0);
  let before = 0;
  for (const item of items) {
    const onProgress = (more) => {
      const text = `Uploading ${item.name}: ${bytes(before + more)} of ${bytes(total)}`;
      report(text, (before + more) / (total || 1));
    };
    onProgress(0);
    try {
      await send(id, join(folder, item.name), item, { method, signal, onProgress });
      if (item.file) outcome.sent++;
    } catch (error) {
      if (signal.aborted) return { ...outcome, cancelled: true };
      if (item.file && method && error.reason === "ALREADY_EXISTS") outcome.taken.push(item);
      else outcome.failed.push(`${item.name}: ${error.message}`);
    }
    before += item.file?.size ?? 0;
  }
  return outcome;
}

async function send(id, path, { file, problem }, { method, signal, onProgress }) {
  if (problem) throw new Error(problem);
  if (!file) return call("POST", v1`/sandboxes/${id}/files/mkdir`, { body: { path }, signal });
  try {
    // Otherwise this would look like a fault of the network.
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new Error(UNREADABLE);
  }
  const options = { query: { path, method }, signal, onProgress };
  return putFile(v1`/sandboxes/${id}/files/content`, file, options);
}
