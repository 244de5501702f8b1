// Characters that draw nothing, or that reorder or break the text around them.
const UNSEEN = /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;

const spell = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

/** Spells those characters out, so that one name cannot pass for another. */
export const visible = (text) => text.replace(UNSEEN, spell);

/** Undoes `visible` in an edit of `original`, for the characters that it had. */
export const unspelt = (text, original) =>
  (original.match(UNSEEN) ?? []).reduce((rest, each) => rest.replaceAll(spell(each), each), text);

/** The same as `visible` for a document, which keeps its lines and tabs. */
export const visibleLines = (text) =>
  text
    .replaceAll("\r\n", "\n")
    .replace(UNSEEN, (character) => ("\n\t".includes(character) ? character : spell(character)));

export const words = (text) => text.split(/[\s,]+/).filter(Boolean);

export const toBase64 = (bytes) =>
  btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));

export const fromBase64 = (text) => Uint8Array.from(atob(text), (each) => each.charCodeAt(0));
