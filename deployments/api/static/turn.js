// One question and its answer, on the page.

import { copy } from "./clipboard.js";
import { element } from "./dom.js";
import { extent, findMarks } from "./grounding.js";
import { overlay } from "./overlay.js";

const SPECIAL_TOKEN = /(<\|\w+\|>)/;
const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped" };

export class Turn {
  #captions;
  #pictures;
  #text = element("p", { className: "text" });
  #error = element("p", { className: "error", role: "alert" });
  #figures = element("ul", { className: "figures" });
  #marks = element("div", { className: "marks" });
  #canvas = element("div", { className: "canvas" });
  #choice = element("select", { ariaLabel: "Picture to draw on" });
  #drawing = element("figure", { className: "drawing", hidden: true }, this.#canvas, this.#choice);
  #drawnOn = null;

  /** `pictures` are the conversation's so far. An answer does not say which it means, so the last is assumed. */
  constructor(draft, reply, pictures, { curl, units }) {
    Object.assign(this, { draft, reply, units });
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
    answer.append(this.#text, this.#drawing, this.#error, element("footer", {}, this.#figures, copyButton(curl)));
    this.element = element("article", {}, question, answer);
  }

  /** Whether later requests include this turn. */
  get counts() {
    return this.reply.text !== "" && this.reply.ending !== "failed";
  }

  render() {
    const { text, ending, error } = this.reply;
    this.element.ariaBusy = String(!ending);
    this.element.classList.toggle("left-out", Boolean(ending) && !this.counts);
    const pieces = text.split(SPECIAL_TOKEN).map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));
    this.#text.replaceChildren(...pieces.filter(Boolean));
    this.#error.textContent = error;

    const items = this.reply.figures().map(([value, name]) => element("li", {}, element("b", {}, value), ` ${name}`));
    if (ending in ENDINGS) items.push(element("li", { className: "ending" }, ENDINGS[ending]));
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

function describe({ width, height, processed_width, processed_height, frames, tokens }) {
  const sizes = `${width}×${height} → ${processed_width}×${processed_height}`;
  return [sizes, frames && `${frames} frames`, `${tokens.toLocaleString("en")} tokens`].filter(Boolean).join(" · ");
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
