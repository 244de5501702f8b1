// What can be done to a sandbox's files.

import { call, readBytes, v1 } from "../api/calls.mjs";
import { bytes, count } from "../logic/format.mjs";
import { baseName, join, parentOf } from "../logic/paths.mjs";
import { visible } from "../logic/text.mjs";
import { ask, field } from "../ui/dialog.mjs";
import { notify } from "../ui/notices.mjs";
import { shared } from "../ui/shared.mjs";

const MAX_DOWNLOAD_BYTES = 256 * 2 ** 20;
const SAVING_MILLISECONDS = 60_000;

/** A file call counts as use and wakes a sandbox, so files are read again only when this changes. */
export const filesChanged = shared(0);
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
  link.download = visible(baseName(info.path)) + suffix;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), SAVING_MILLISECONDS);
}

export async function upload(id, folder, files) {
  const put = (file, method) =>
    change("PUT", v1`/sandboxes/${id}/files/content`, {
      query: { path: join(folder, file.name), method },
      body: file,
    });
  const taken = [];
  for (const file of files) {
    notify(`Uploading ${file.name}…`);
    try {
      await put(file, "WRITE_METHOD_EXCLUSIVE");
    } catch (error) {
      if (error.reason !== "ALREADY_EXISTS") throw error;
      taken.push(file);
    }
  }
  if (!taken.length) return `Uploaded ${count(files.length, "file")}.`;
  ask({
    title: `Replace ${count(taken.length, "file")}?`,
    text: `This folder already has ${taken.map(({ name }) => name).join(", ")}.`,
    verb: "Replace",
    danger: true,
    async submit() {
      for (const file of taken) await put(file);
      return `Uploaded ${count(files.length, "file")}.`;
    },
  });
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
    submit: ({ name }) =>
      change("POST", v1`/sandboxes/${id}/files/move`, {
        body: { path, destination: join(parentOf(path), name) },
      }),
  });

export const askRemove = (id, { path, type }) =>
  ask({
    title: `Delete ${baseName(path)}?`,
    text: type === "FILE_TYPE_FOLDER" ? `All that is in ${path} goes with it.` : path,
    verb: "Delete",
    danger: true,
    submit: () => change("DELETE", v1`/sandboxes/${id}/files`, { query: { path } }),
  });
