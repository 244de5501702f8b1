import { useState } from "hooks";
import { signIn } from "../api/session.mjs";
import { field } from "../ui/dialog.mjs";
import { banner } from "../ui/parts.mjs";
import { useTitle } from "../ui/route.mjs";
import { tags } from "../ui/tags.mjs";

const { button, code, div, form, h1, img, main, p } = tags;

export function SignInPage({ waiting, problem }) {
  const [refusal, setRefusal] = useState("");
  useTitle("Sign in");

  function onSubmit(event) {
    event.preventDefault();
    const key = String(new FormData(event.target).get("key")).trim();
    signIn(key).catch(({ message }) => setRefusal(message));
  }

  const complaint = (refusal || problem) && banner("bad", refusal || problem);
  if (waiting) return main({ class: "sign-in" }, div(complaint, div({ class: "loading" })));
  return main(
    { class: "sign-in" },
    form(
      { class: "card", onSubmit },
      img({ src: "icon.svg", alt: "" }),
      h1("Sign in to Caisson"),
      p({ class: "muted" }, "Run ", code("caisson console"), " for a link, or paste a key."),
      field("key", "API key", { type: "password", required: true, autofocus: true }),
      complaint,
      button({ class: "primary" }, "Sign in"),
    ),
  );
}
