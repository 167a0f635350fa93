// One question and its answer, on the page.

import { copy } from "./clipboard.js";
import { element } from "./dom.js";
import { extent, findMarks } from "./grounding.js";
import { overlay } from "./overlay.js";

const SPECIAL_TOKEN = /(<\|\w+\|>)/;
const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped" };
const LEFT_OUT = "The model does not see this turn until a retry succeeds.";

export class Turn {
  #captions;
  #pictures;
  #thoughts = element("p");
  #reasoning = element("details", { className: "reasoning", open: true }, element("summary", {}, "Reasoning"));
  #retry = element("button", { type: "button", className: "retry" }, "Retry");
  #text = element("p", { className: "text" });
  #error = element("p", { className: "error", role: "alert" });
  #figures = element("ul", { className: "figures" });
  #marks = element("div", { className: "marks" });
  #canvas = element("div", { className: "canvas" });
  #choice = element("select", { ariaLabel: "Picture to draw on" });
  #drawing = element("figure", { className: "drawing", hidden: true }, this.#canvas, this.#choice);
  #drawnOn = null;

  /** `history` holds the earlier turns that the request includes, and `options` its other fields. */
  constructor({ draft, history, options }, reply, { curl, units, retry }) {
    Object.assign(this, { draft, history, options, reply, units });
    this.files = [...history, this].flatMap((turn) => turn.draft.attachments);
    this.#retry.onclick = () => retry(this);
    this.#reasoning.append(this.#thoughts);

    // An answer does not say which picture it means, so the last is assumed.
    const pictures = this.files.filter(({ kind }) => kind === "image");
    this.#pictures = pictures;
    this.#choice.append(...pictures.map(({ name }, index) => new Option(`${index + 1}. ${name}`)));
    Object.assign(this.#choice, { selectedIndex: pictures.length - 1, hidden: pictures.length < 2 });
    this.#choice.onchange = () => this.render();

    this.#captions = draft.attachments.map(() => element("span"));
    const files = draft.attachments.map((file, index) => {
      const caption = element("figcaption", {}, element("b", {}, file.name), this.#captions[index]);
      return element("figure", {}, file.preview(), caption);
    });
    const question = element("section", { className: "question", ariaLabel: "You" });
    question.append(element("div", { className: "files" }, ...files), element("p", { className: "text" }, draft.text));
    const answer = element("section", { className: "answer", ariaLabel: "The model" });
    const footer = element("footer", {}, this.#figures, this.#retry, copyButton(() => curl(this)));
    answer.append(this.#reasoning, this.#text, this.#drawing, this.#error, footer);
    this.element = element("article", {}, question, answer);
    this.render();
  }

  /** Whether later requests include this turn. */
  get counts() {
    return this.reply.text !== "" && this.reply.ending !== "failed";
  }

  render() {
    const { text, reasoning, ending, error } = this.reply;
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
    for (const [index, { size }] of this.draft.attachments.entries()) {
      if (size) this.#captions[index].textContent = describe(size);
    }
    this.#draw(findMarks(text), this.#pictures[this.#choice.selectedIndex]);
  }

  #draw(marks, picture) {
    this.#drawing.hidden = !marks.length || !picture;
    if (this.#drawing.hidden) return;
    if (picture !== this.#drawnOn) this.#canvas.replaceChildren(picture.preview(), this.#marks);
    this.#drawnOn = picture;
    this.#marks.replaceChildren(...overlay(marks, extent(this.units(), this.reply.model, picture.size)));
  }
}

function describe({ width, height, processed_width, processed_height, frames, lost_frames, tokens }) {
  const sizes = `${width}×${height} → ${processed_width}×${processed_height}`;
  const counts = [frames && `${frames} frames`, lost_frames && `${lost_frames} lost to damage`];
  return [sizes, ...counts, `${tokens.toLocaleString("en")} tokens`].filter(Boolean).join(" · ");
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
