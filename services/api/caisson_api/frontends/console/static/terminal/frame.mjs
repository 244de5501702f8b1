// Draws a guest's output. It has no origin, key or network: only a channel to the console.

import { FitAddon } from "../vendor/xterm/addon-fit.mjs";
import { Terminal } from "../vendor/xterm/xterm.mjs";

const THEME = {
  background: "#0c151b",
  foreground: "#d9e4ea",
  cursor: "#5fd0e3",
  selectionBackground: "#2a5563",
  red: "#f47f7f",
  green: "#6fd39b",
  yellow: "#e9c46a",
  blue: "#79b4f7",
  magenta: "#c9a0f0",
  cyan: "#5fd0e3",
  brightBlack: "#7b8f9a",
  brightRed: "#ffa0a0",
  brightGreen: "#8fe8b5",
  brightYellow: "#f7dc94",
  brightBlue: "#9ccaff",
  brightMagenta: "#dfc0fb",
  brightCyan: "#92e6f3",
};

// What a terminal sends by itself: its kind, modes, colours, size, focus or cursor's place.
// biome-ignore lint/suspicious/noControlCharactersInRegex: each begins with ESC.
const REPORT = /^\x1b(\[[?>]?[\d;]*\$?[cnRtyIO]|[P\]].+)$/s;

function connect(port) {
  const terminal = new Terminal({
    theme: THEME,
    fontFamily: 'ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace',
    fontSize: 13,
    lineHeight: 1.2,
    scrollback: 10000,
    // A guest's hyperlinks stay text.
    linkHandler: { activate() {} },
  });
  const fitter = new FitAddon();
  const screen = document.getElementById("screen");
  terminal.loadAddon(fitter);
  terminal.open(screen);
  // The frame can get the focus before it has a terminal, or on its margin.
  addEventListener("focus", () => terminal.focus());
  if (document.hasFocus()) terminal.focus();

  // Whatever asked the terminal a question in old output is no longer waiting for the answer.
  let replaying = false;
  const type = (input) => port.postMessage({ input });
  terminal.onData((text) => {
    if (!replaying || !REPORT.test(text)) type(new TextEncoder().encode(text));
  });
  terminal.onBinary((text) => type(Uint8Array.from(text, (each) => each.charCodeAt(0))));
  terminal.attachCustomKeyEventHandler((event) => {
    if (!event.ctrlKey || event.altKey) return true;
    const key = event.key.toLowerCase();
    if (key === "m") {
      event.preventDefault();
      if (event.type === "keydown") port.postMessage({ leave: true });
    }
    // The browser copies and pastes.
    return !(key === "m" || key === "v" || (key === "c" && terminal.hasSelection()));
  });
  // A key that takes the focus away comes up elsewhere. xterm.js would think it still down, and drop
  // text that comes with no key, as from dictation or an emoji picker. Shift has no other effect.
  terminal.textarea.addEventListener("blur", ({ target }) =>
    target.dispatchEvent(new KeyboardEvent("keyup", { key: "Shift", keyCode: 16 })),
  );
  addEventListener("copy", () => terminal.clearSelection());

  const measure = () => {
    if (screen.clientHeight) fitter.fit();
    port.postMessage({ size: { columns: terminal.cols, rows: terminal.rows } });
  };
  new ResizeObserver(measure).observe(screen);
  measure();

  port.onmessage = ({ data }) => {
    if (data.reset) terminal.reset();
    if (data.focus) terminal.focus();
    if (!data.output) return;
    replaying = data.old;
    terminal.write(data.output, () => {
      replaying = false;
      port.postMessage({ drawn: true });
    });
  };
}

addEventListener("message", function first({ source, ports: [port] }) {
  if (source !== parent || !port) return;
  removeEventListener("message", first);
  connect(port);
});
