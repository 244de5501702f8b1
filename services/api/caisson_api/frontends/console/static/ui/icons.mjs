import { tags } from "./tags.mjs";

const { svg, path } = tags;

// Strokes on a grid of 16 by 16.
const STROKES = {
  box: "M8 1.5l5.5 3v7L8 14.5l-5.5-3v-7zM2.5 4.5L8 7.5l5.5-3M8 7.5v7",
  camera: "M1.5 5h3l1-2h5l1 2h3v8h-13zM8 6.5a2.2 2.2 0 1 0 .01 0",
  check: "M3 8.5l3.5 3.5L13 4.5",
  close: "M4 4l8 8M12 4l-8 8",
  download: "M8 2v8M4.5 7L8 10.5 11.5 7M2.5 13.5h11",
  edit: "M2.5 13.5l.5-3 8-8L13.5 5l-8 8zM9.5 4L12 6.5",
  file: "M3.5 1.5h6l3 3v10h-9zM9 1.5V5h3.5",
  folder: "M1.5 3h4.5l1.5 2h7v8h-13z",
  fork: "M4 5v1c0 3 4 1 4 5M12 5v1c0 3-4 1-4 5M4 2a1.5 1.5 0 1 0 .01 0M12 2a1.5 1.5 0 1 0 .01 0M8 11a1.5 1.5 0 1 0 .01 0",
  globe: "M8 1.5a6.5 6.5 0 1 0 .01 0M1.5 8h13M8 1.5c-3.5 4-3.5 9 0 13 3.5-4 3.5-9 0-13",
  key: "M5 8a3 3 0 1 0 .01 0M7.2 8.8L14 2M11.5 4.5l2 2M9.5 6.5L11 8",
  keyboard: "M1.5 4h13v8h-13zM4 6.7h.1M6.7 6.7h.1M9.3 6.7h.1M12 6.7h.1M5 9.5h6",
  layers: "M8 2l6.5 3.2L8 8.4 1.5 5.2zM1.5 8.2L8 11.4l6.5-3.2M1.5 11.2L8 14.4l6.5-3.2",
  leave: "M6.5 2.5h-4v11h4M6.5 8H14M11 5l3 3-3 3",
  moon: "M13.5 9.5A6 6 0 1 1 6.5 2.5a5 5 0 0 0 7 7z",
  open: "M7 3H3v10h10V9M9.5 2.5h4v4M13.5 2.5L7.5 8.5",
  pause: "M5.5 3v10M10.5 3v10",
  play: "M4.5 2.5v11L13 8z",
  plus: "M8 3v10M3 8h10",
  server: "M2 2.5h12V7H2zM2 9h12v4.5H2zM4.5 4.8h.1M4.5 11.3h.1",
  share:
    "M6 3a2.2 2.2 0 1 0 .01 0M1.5 13.5a4.5 4 0 0 1 9 0M10.5 3.2a2.2 2.2 0 0 1 0 4M12 9.8a4 4 0 0 1 2.5 3.7",
  terminal: "M1.5 2.5h13v11h-13zM4.5 6l2 2-2 2M8.5 10.5h3",
  theme: "M8 2a6 6 0 1 0 .01 0M8 2v12M8 5h5M8 8h6M8 11h5",
  trash: "M2.5 4h11M6 4V2h4v2M4 4l.5 10h7L12 4M6.7 7v4M9.3 7v4",
  undo: "M2.5 2.5v4h4M2.8 6.3A5.5 5.5 0 1 1 3 10.5",
  upload: "M8 10.5v-8M4.5 5.5L8 2l3.5 3.5M2.5 13.5h11",
};

export const icon = (name) =>
  svg({ class: "icon", viewBox: "0 0 16 16", "aria-hidden": true }, path({ d: STROKES[name] }));
