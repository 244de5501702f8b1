import { useEffect, useMemo, useRef, useState } from "hooks";
import {
  askFolder,
  askRemove,
  askRename,
  download,
  filesChanged,
  isFolder,
  rereadFiles,
} from "../actions/files.mjs";
import { lifecycleActions } from "../actions/lifecycle.mjs";
import { chosen, dropped, upload } from "../actions/upload.mjs";
import { get, readBytes, stream, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import * as format from "../logic/format.mjs";
import { ancestry, baseName, pictureType } from "../logic/paths.mjs";
import { icon } from "../ui/icons.mjs";
import {
  action,
  actions,
  empty,
  footnote,
  grid,
  loaded,
  mono,
  muted,
  searchBox,
  when,
} from "../ui/parts.mjs";
import { sandboxHref, useQuery } from "../ui/route.mjs";
import { h, tags } from "../ui/tags.mjs";

const { a, div, img, input, nav, pre, span, td, tr } = tags;
const MOST_ENTRIES = 5000;
const MOST_ROWS = 500;
const DISK_FULL = "disk is nearly full";
const TEXT_BYTES = 256 * 1024;
const PICTURE_BYTES = 8 * 2 ** 20;

const href = (id, path) => sandboxHref(id, "files", { path });

export function FilesTab({ sandbox, path }) {
  // One that waits for disk space still lists and deletes files, which is how to make room.
  const waits =
    sandbox.state === "SANDBOX_STATE_PAUSED" && sandbox.state_reason.includes(DISK_FULL);
  if (sandbox.state === "SANDBOX_STATE_RUNNING" || waits) return h(Browser, { sandbox, path });
  const title = `The sandbox is ${format.choice(sandbox.state)}`;
  const wake = actions(lifecycleActions(sandbox, { slot: "wake" }));
  return div({ class: "card" }, empty(title, "Files can be read only while it runs.", wake));
}

async function read(id, path, signal) {
  const { info } = await get(v1`/sandboxes/${id}/files/stat`, { path }, signal);
  if (isFolder(info)) {
    const entries = [];
    for await (const batch of stream("GET", v1`/sandboxes/${id}/files`, {
      query: { path },
      signal,
    })) {
      if (entries.push(...batch.entries) > MOST_ENTRIES) break;
    }
    return { info, entries };
  }
  // Reading a pipe or a device might never end.
  if ((info.link_end ?? info).type !== "FILE_TYPE_FILE") return { info };
  const limit = /\.(png|jpe?g|gif|webp)$/i.test(path) ? PICTURE_BYTES : TEXT_BYTES;
  const source = v1`/sandboxes/${id}/files/content`;
  const { blob, whole } = await readBytes(source, { query: { path }, signal }, limit);
  return { info, content: new Uint8Array(await blob.arrayBuffer()), whole };
}

function Browser({ sandbox: { id, update_time }, path }) {
  // The change may be a rollback.
  const live = useLive((signal) => read(id, path, signal), [id, path, update_time], {
    every: Infinity,
    on: filesChanged,
  });
  const here = live.data?.info.path ?? path;
  const crumbs = nav(
    { class: "crumbs mono", "aria-label": "Path" },
    ancestry(here.startsWith("/") ? here : "/").map((each) =>
      a(
        { href: href(id, each), "aria-current": each === here ? "location" : null },
        baseName(each),
      ),
    ),
  );
  if (live.data?.entries) return h(Folder, { key: here, id, crumbs, live });
  const tools = live.data?.content && [
    action({ name: "Refresh", symbol: "undo", run: rereadFiles }),
    action({ name: "Download", symbol: "download", run: () => download(id, live.data.info) }),
  ];
  return [
    div({ class: "toolbar" }, crumbs, actions(tools)),
    div(
      { class: "card" },
      loaded(live, (file) => h(Preview, file)),
    ),
  ];
}

function Folder({ id, crumbs, live }) {
  const [query, setQuery] = useQuery("filter");
  const [dropping, setDropping] = useState(false);
  const chooser = useRef(null);
  const { info, entries } = live.data;
  const send = (items) => items.length && upload(id, info.path, items);
  const found = entries
    .filter(({ path }) => baseName(path).toLowerCase().includes(query.toLowerCase()))
    .sort((a, b) => Number(isFolder(b)) - Number(isFolder(a)));

  function onDrag(event) {
    event.preventDefault();
    setDropping(event.type === "dragover");
    if (event.type === "drop") dropped(event.dataTransfer).then(send);
  }

  function onChange({ target }) {
    send(chosen(target.files));
    target.value = "";
  }

  const listing = () => [
    found.length
      ? grid(
          "Files",
          ["Name", "Size", "Owner", "Mode", "Modified", "_Actions"],
          found.slice(0, MOST_ROWS).map((entry) => row(id, entry)),
        )
      : empty(
          entries.length ? "No name matches" : "This folder is empty",
          "Drop files or folders here to upload them.",
        ),
    found.length > MOST_ROWS &&
      footnote(`The first ${MOST_ROWS} are shown. Filter to find others.`),
    entries.length > MOST_ENTRIES &&
      footnote(`Only the first ${format.number(entries.length)} names were read.`),
  ];
  return [
    div(
      { class: "toolbar" },
      crumbs,
      actions(
        searchBox("Filter by name", query, setQuery),
        action({ name: "Refresh", symbol: "undo", run: rereadFiles }),
        action({
          name: "New folder",
          symbol: "plus",
          shortcut: "n",
          run: () => askFolder(id, info.path),
        }),
        action({ name: "Upload", symbol: "upload", run: () => chooser.current.click() }),
      ),
      input({ ref: chooser, type: "file", multiple: true, hidden: true, onChange }),
    ),
    div(
      {
        class: `card ${dropping ? "dropping" : ""}`,
        onDragOver: onDrag,
        onDragLeave: onDrag,
        onDrop: onDrag,
      },
      loaded(live, listing),
    ),
  ];
}

function row(id, entry) {
  const [name, folder] = [baseName(entry.path), isFolder(entry)];
  const tool = (verb, symbol, run, kind) =>
    action({ name: verb, about: name, symbol, kind, compact: true, run: () => run(id, entry) });
  return tr(
    { key: entry.path },
    td(
      div(
        { class: `file ${folder ? "folder" : ""}` },
        icon(folder ? "folder" : "file"),
        a({ class: "clipped", href: href(id, entry.path), title: name }, name),
        entry.symlink_target && span({ class: "clipped muted" }, `→ ${entry.symlink_target}`),
      ),
    ),
    td({ class: "tight" }, entry.type === "FILE_TYPE_FILE" && format.bytes(entry.size)),
    td(div({ class: "clipped muted" }, entry.owner)),
    td({ class: "tight muted" }, mono(format.permissions(entry.mode))),
    td({ class: "tight" }, muted(when(entry.modify_time))),
    td(
      actions(
        entry.type !== "FILE_TYPE_OTHER" && tool("Download", "download", download),
        tool("Rename", "edit", askRename),
        tool("Delete", "trash", askRemove, "risky"),
      ),
    ),
  );
}

function Preview({ info, content, whole }) {
  const type = content && whole && pictureType(content);
  const picture = useMemo(
    () => type && URL.createObjectURL(new Blob([content], { type })),
    [content],
  );
  useEffect(() => () => picture && URL.revokeObjectURL(picture), [picture]);
  if (!content) return empty("No preview", "This is a device, a pipe, a socket or a broken link.");
  if (picture) return div({ class: "picture" }, img({ src: picture, alt: baseName(info.path) }));
  if (!content.length) return empty("This file is empty");
  if (content.includes(0)) return empty("No preview", `${format.bytes(info.size)} of binary data.`);
  return [
    pre(
      { class: "document", tabIndex: 0 },
      new TextDecoder().decode(content.subarray(0, TEXT_BYTES)),
    ),
    (!whole || content.length > TEXT_BYTES) &&
      footnote(`The first ${format.bytes(TEXT_BYTES)} are shown.`),
  ];
}
