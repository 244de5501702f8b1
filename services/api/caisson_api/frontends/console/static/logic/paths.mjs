export const baseName = (path) => path.slice(path.lastIndexOf("/") + 1) || "/";

export const parentOf = (path) => path.slice(0, Math.max(path.lastIndexOf("/"), 0)) || "/";

export const join = (folder, name) =>
  name.startsWith("/") ? name : `${folder.replace(/\/$/, "")}/${name}`;

/** Every folder from the root down to the path, and the path itself. */
export function ancestry(path) {
  const names = path.split("/").filter(Boolean);
  return ["/", ...names.map((_, place) => `/${names.slice(0, place + 1).join("/")}`)];
}

const PICTURES = Object.entries({
  "image/png": /^\x89PNG\r\n/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/gif": /^GIF8[79]a/,
  "image/webp": /^RIFF.{4}WEBP/s,
});

/** Only formats that cannot hold a script. An SVG file is shown as its text. */
export function pictureType(content) {
  const start = String.fromCharCode(...content.subarray(0, 12));
  return PICTURES.find(([, magic]) => magic.test(start))?.[0];
}
