/** Parses the api's server-sent events. The result takes text, and gives the events it ends. */
export function eventParser() {
  let pending = "";
  return (text) => {
    const blocks = (pending + text).split("\n\n");
    pending = blocks.pop();
    return blocks.map(parse).filter((event) => event.data !== undefined);
  };
}

function parse(block) {
  const event = { name: "message", data: undefined };
  for (const line of block.split("\n")) {
    if (line.startsWith("event: ")) event.name = line.slice("event: ".length);
    if (line.startsWith("data: ")) event.data = JSON.parse(line.slice("data: ".length));
  }
  return event;
}
