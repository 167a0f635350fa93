// One question and its answer, on the page.

import { copy } from "./clipboard.js";
import { element } from "./dom.js";
import { drawing } from "./drawing.js";
import { describe } from "./pictures.js";

const SPECIAL_TOKEN = /(<\|\w+\|>)/;
const ENDINGS = { length: "Cut off at the token limit", repetition: "Ended because it repeated itself", stopped: "Stopped" };
const LEFT_OUT = "The model does not see this turn until a retry succeeds.";

export class Turn {
  #captions;
  #thoughts = element("p");
  #reasoning = element("details", { className: "reasoning", open: true }, element("summary", {}, "Reasoning"));
  #retry = element("button", { type: "button", className: "retry" }, "Retry");
  #text = element("p", { className: "text" });
  #error = element("p", { className: "error", role: "alert" });
  #figures = element("ul", { className: "figures" });
  #drawing = null;

  /** `history` holds the earlier turns that the request includes, and `options` its other fields. */
  constructor({ draft, history, options }, reply, { curl, retry }) {
    Object.assign(this, { draft, history, options, reply });
    this.files = [...history, this].flatMap((turn) => turn.draft.attachments);
    this.#retry.onclick = () => retry(this);
    this.#reasoning.append(this.#thoughts);

    this.#captions = draft.attachments.map(() => element("span"));
    const files = draft.attachments.map((file, index) => {
      const caption = element("figcaption", {}, element("b", {}, file.name), this.#captions[index]);
      return element("figure", {}, file.preview(), caption);
    });
    const question = element("section", { className: "question", ariaLabel: "You" });
    question.append(element("div", { className: "files" }, ...files), element("p", { className: "text" }, draft.text));
    const answer = element("section", { className: "answer", ariaLabel: "The model" });
    const footer = element("footer", {}, this.#figures, this.#retry, copyButton(() => curl(this)));
    answer.append(this.#reasoning, this.#text, this.#error, footer);
    this.element = element("article", {}, question, answer);
    this.render();
  }

  /** Whether later requests include this turn. */
  get counts() {
    return this.reply.text !== "" && this.reply.ending !== "failed";
  }

  render() {
    const { text, reasoning, boxes, ending, error } = this.reply;
    const leftOut = Boolean(ending) && !this.counts;
    this.element.ariaBusy = String(!ending);
    this.element.classList.toggle("left-out", leftOut);
    this.#retry.hidden = !leftOut;
    this.#reasoning.hidden = !reasoning;
    this.#thoughts.textContent = reasoning;
    const pieces = text.split(SPECIAL_TOKEN).map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));
    this.#text.replaceChildren(...pieces.filter(Boolean));
    this.#error.textContent = error;

    const items = this.reply.figures().map(([value, name]) => element("li", {}, element("b", {}, value), ` ${name}`));
    if (ending in ENDINGS) items.push(element("li", { className: "ending" }, ENDINGS[ending]));
    if (leftOut) items.push(element("li", {}, LEFT_OUT));
    this.#figures.replaceChildren(...items);
    for (const [index, { sizes }] of this.draft.attachments.entries()) {
      if (sizes.length) this.#captions[index].textContent = describe(sizes);
    }
    this.#drawing ??= drawing(boxes, this.files);
    if (this.#drawing && !this.#drawing.parentNode) this.#text.after(this.#drawing);
  }
}

function copyButton(command) {
  const label = "Copy as curl";
  const button = element("button", { type: "button", ariaLive: "polite" }, label);
  button.onclick = async () => {
    button.textContent = (await copy(command(), button)) ? "Copied" : "The browser refused";
    setTimeout(() => (button.textContent = label), 2000);
  };
  return button;
}
