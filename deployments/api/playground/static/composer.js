// The message being written: its text, and the files dropped, pasted or picked for it.

import { Attachment } from "./attachment.js";
import { element } from "./dom.js";
import { saveFile } from "./storage.js";

export class Composer {
  #attachments = [];
  #reading = Promise.resolve();
  #onRemove;

  /** `onRemove` is given the attachments that the user takes out. */
  constructor(form, onRemove) {
    this.#onRemove = onRemove;
    [this.text, this.tray, this.notice] = ["#text", "#tray", "#notice"].map((id) => form.querySelector(id));
    this.text.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!event.repeat) form.requestSubmit(); // a held key would send a refused message over and over
    };

    const picker = form.querySelector("#picker");
    form.querySelector("#attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.attach(picker.files);
      picker.value = ""; // so that the same file can be picked again
    };

    document.onpaste = (event) => {
      const { files, types } = event.clipboardData;
      const isRichText = types.includes("text/plain") && types.includes("text/html"); // office programs add a picture
      if (!files.length || isRichText) return;
      event.preventDefault();
      this.attach(files);
    };

    document.ondragover = document.ondragleave = document.ondrop = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      form.classList.toggle("dropping", event.type === "dragover");
      if (event.type === "drop") this.attach(event.dataTransfer.files);
    };
  }

  /** Reads the files one after another, which keeps their order. */
  attach(files) {
    this.notice.textContent = "";
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => Attachment.read(file))
        .then((attachment) => {
          this.#show([...this.#attachments, attachment]);
          saveFile(attachment.id, file);
        })
        .catch((error) => this.notice.append(`${error.message} `));
    }
    this.text.focus();
  }

  /** Empties the composer, once its files are read. Resolves to what it held, or to null if that was nothing. */
  async take() {
    await this.#reading;
    if (this.#isEmpty) return null;
    const { draft } = this;
    this.text.value = this.notice.textContent = "";
    this.#show([]);
    return draft;
  }

  /** Puts a draft back, unless the user has begun another. */
  restore({ text, attachments }) {
    if (!this.#isEmpty) return;
    this.text.value = text;
    this.#show(attachments);
  }

  /** Adds the draft of an earlier visit to whatever the browser has refilled, or the user has added since. */
  resume({ text, attachments }) {
    this.text.value ||= text;
    this.#show([...attachments, ...this.#attachments]);
  }

  /** Takes out a draft that was put back, unless the user has changed it. */
  withdraw({ text, attachments }) {
    const ids = (files) => files.map(({ id, pages }) => `${id}:${pages}`).join(" ");
    if (text !== this.text.value || ids(attachments) !== ids(this.#attachments)) return;
    this.text.value = "";
    this.#show([]);
  }

  get draft() {
    return { text: this.text.value, attachments: this.#attachments };
  }

  get #isEmpty() {
    return !this.text.value.trim() && !this.#attachments.length;
  }

  #show(attachments) {
    this.#attachments = attachments;
    this.tray.replaceChildren(...attachments.map((attachment, index) => this.#chip(attachment, index)));
  }

  #chip(attachment, index) {
    const onclick = () => {
      this.#show(this.#attachments.toSpliced(index, 1));
      this.#onRemove([attachment]);
      this.text.focus();
    };
    const remove = element("button", { type: "button", ariaLabel: `Remove ${attachment.name}`, onclick }, "×");
    const name = element("span", {}, attachment.name);
    const pages = attachment.kind === "pdf" ? [this.#pagesField(attachment, index)] : [];
    return element("li", {}, attachment.preview({ controls: false }), name, ...pages, remove);
  }

  #pagesField(attachment, index) {
    return element("input", {
      value: attachment.pages,
      ariaLabel: `Pages of ${attachment.name}`,
      placeholder: "All pages",
      title: "Pages to send, such as 1-3,7",
      oninput: ({ target }) => {
        this.#attachments = this.#attachments.with(index, attachment.withPages(target.value.trim()));
      },
    });
  }
}
