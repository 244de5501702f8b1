// Characters that draw nothing, or that reorder or break the text around them.
const HIDDEN = /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;

const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

/** Escapes those characters, so that one name cannot pass for another. */
export const visible = (text) => text.replace(HIDDEN, escaped);

/** Undoes `visible` in an edit of `original`, for the characters that it had. */
export const unescaped = (text, original) =>
  (original.match(HIDDEN) ?? []).reduce((rest, each) => rest.replaceAll(escaped(each), each), text);

/** The same as `visible` for a document, which keeps its lines and tabs. */
export const visibleLines = (text) =>
  text
    .replaceAll("\r\n", "\n")
    .replace(HIDDEN, (character) => ("\n\t".includes(character) ? character : escaped(character)));

export const words = (text) => text.split(/[\s,]+/).filter(Boolean);

export const toBase64 = (bytes) =>
  btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));

export const fromBase64 = (text) => Uint8Array.from(atob(text), (each) => each.charCodeAt(0));
