import { render } from "preact";
import { restoreSession } from "./api/session.mjs";
import { App } from "./app.mjs";
import { h } from "./ui/tags.mjs";

restoreSession();
render(h(App), document.getElementById("root"));
