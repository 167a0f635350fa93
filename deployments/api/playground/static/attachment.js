// An image or a video that the user chose.

import { element } from "./dom.js";
import { deleteFile } from "./storage.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|mkv|webm|avi|mpe?g)$/i; // for systems that give these files no type
const MAX_MIB = 256; // in base64, a file much larger is longer than a string may be

export class Attachment {
  /** Throws, with a message for the user, if the file cannot be sent. The server judges its format. */
  static async read(file, id = crypto.getRandomValues(new Uint32Array(4)).join("-")) {
    if (file.size > MAX_MIB * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_MIB} MiB.`);
    const reader = new FileReader();
    await new Promise((resolve, reject) => {
      reader.onload = resolve;
      reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
      reader.readAsDataURL(file);
    });
    return new Attachment(id, file, reader.result);
  }

  constructor(id, file, dataUrl) {
    this.id = id; // in the browser's storage
    this.name = file.name;
    this.kind = file.type.startsWith("video/") || VIDEO_NAME.test(file.name) ? "video" : "image";
    this.part = { type: `${this.kind}_url`, [`${this.kind}_url`]: { url: dataUrl } };
    this.previewUrl = URL.createObjectURL(file);
    this.size = undefined; // its entry in a reply's `media`
  }

  /** The server reads formats that browsers do not, such as HEIC and TIFF. Those get a blank in their place. */
  preview({ controls = true } = {}) {
    const view =
      this.kind === "video"
        ? element("video", { src: this.previewUrl, controls, muted: true, ariaLabel: this.name })
        : element("img", { src: this.previewUrl, alt: this.name });
    view.onerror = () => {
      const blank = element("div", { className: "blank" }, "No preview");
      if (this.size) blank.style.aspectRatio = `${this.size.width} / ${this.size.height}`;
      view.replaceWith(blank);
    };
    return view;
  }

  release() {
    URL.revokeObjectURL(this.previewUrl);
    deleteFile(this.id);
  }
}
