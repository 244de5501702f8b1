// The console's end of the channel to a terminal's frame, which it does not trust.

const isLength = (value) => Number.isInteger(value) && value > 0 && value < 65536;

export class Screen {
  size;
  onInput = (_bytes) => {};
  onLeave = () => {};
  onResize = () => {};
  #frame;
  #port;
  #drawing = Promise.resolve();
  #drawn = () => {};

  /** Resolves once the frame has said how large it is. */
  static of(frame) {
    const screen = new Screen(frame);
    return new Promise((resolve) => (screen.onResize = () => resolve(screen)));
  }

  constructor(frame) {
    const { port1, port2 } = new MessageChannel();
    [this.#frame, this.#port] = [frame, port1];
    port1.onmessage = ({ data }) => this.#receive(data);
    // The frame has no origin by which to name it.
    frame.contentWindow.postMessage(null, "*", [port2]);
  }

  /** Resolves once the bytes are drawn, so that a flood waits in the guest. */
  show(output, old) {
    const draw = (resolve) => {
      this.#drawn = resolve;
      this.#port.postMessage({ output, old });
    };
    this.#drawing = this.#drawing.then(() => new Promise(draw));
    return this.#drawing;
  }

  reset() {
    // Output that is still being drawn would land on the clean screen.
    this.#drawing = this.#drawing.then(() => this.#port.postMessage({ reset: true }));
  }

  focus() {
    this.#frame.focus();
    this.#port.postMessage({ focus: true });
  }

  #receive({ drawn, input, leave, size }) {
    if (drawn) this.#drawn();
    if (leave) this.onLeave();
    if (input instanceof Uint8Array) this.onInput(input);
    const { columns, rows } = size ?? {};
    const changed = columns !== this.size?.columns || rows !== this.size?.rows;
    if (isLength(columns) && isLength(rows) && changed) {
      this.size = { columns, rows };
      this.onResize();
    }
  }
}
