// What can be done to a sandbox's files.

import { call, readBytes, v1 } from "../api/calls.mjs";
import { bytes } from "../logic/format.mjs";
import { baseName, join, parentOf } from "../logic/paths.mjs";
import { unescaped, visible } from "../logic/text.mjs";
import { ask, field } from "../ui/dialog.mjs";
import { observable } from "../ui/observable.mjs";

const MAX_DOWNLOAD_BYTES = 256 * 2 ** 20;
const SAVING_MILLISECONDS = 60_000;

/** A file call counts as use and wakes a sandbox, so files are read again only when this changes. */
export const filesChanged = observable(0);
export const rereadFiles = () => filesChanged.set(filesChanged.value + 1);

const change = (...request) => call(...request).finally(rereadFiles);

export const isFolder = (info) => (info.link_end ?? info).type === "FILE_TYPE_FOLDER";

/** A folder comes as a tar archive. */
export async function download(id, info) {
  const [route, suffix] = isFolder(info) ? ["archive", ".tar"] : ["content", ""];
  const options = { query: { path: info.path } };
  const source = v1`/sandboxes/${id}/files/${route}`;
  const { blob, whole } = await readBytes(source, options, MAX_DOWNLOAD_BYTES);
  if (!whole) {
    throw new Error(`That is over ${bytes(MAX_DOWNLOAD_BYTES)}. Fetch it with \`caisson cp\`.`);
  }
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob);
  link.download = baseName(info.path) + suffix;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), SAVING_MILLISECONDS);
}

export const askFolder = (id, folder) =>
  ask({
    title: "New folder",
    body: field("name", "Name", { required: true }),
    verb: "Create",
    submit: ({ name }) =>
      change("POST", v1`/sandboxes/${id}/files/mkdir`, { body: { path: join(folder, name) } }),
  });

export const askRename = (id, { path }) =>
  ask({
    title: `Rename ${baseName(path)}`,
    body: field("name", "New name", {
      value: visible(baseName(path)),
      required: true,
      hint: "A path moves it. A file that is there already is replaced.",
    }),
    verb: "Rename",
    async submit({ name }) {
      if (name === visible(baseName(path))) return;
      const destination = join(parentOf(path), unescaped(name, baseName(path)));
      await change("POST", v1`/sandboxes/${id}/files/move`, { body: { path, destination } });
    },
  });

export const askRemove = (id, { path, type }) =>
  ask({
    title: `Delete ${baseName(path)}?`,
    text: type === "FILE_TYPE_FOLDER" ? `All that is in ${path} goes with it.` : path,
    verb: "Delete",
    danger: true,
    submit: () => change("DELETE", v1`/sandboxes/${id}/files`, { query: { path } }),
  });
