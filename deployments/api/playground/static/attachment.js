// An image, a PDF or a video that the user chose.

import { element } from "./dom.js";
import { deleteFile } from "./storage.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|mkv|webm|avi|mpe?g)$/i; // for systems that give these files no type
const PDF = "application/pdf";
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
    this.kind = kindOf(file);
    this.dataUrl = dataUrl;
    // A PDF's link opens it, so its type is forced: a web page that is named like a PDF must not run here.
    this.previewUrl = URL.createObjectURL(this.kind === "pdf" ? new Blob([file], { type: PDF }) : file);
    this.pages = ""; // those of a PDF that are sent, as in "1-3,7". Empty means all.
    this.sizes = []; // its entries in a reply's `media`
  }

  get part() {
    const { kind, name, dataUrl, pages } = this;
    if (kind === "pdf") return { type: "file", file: { filename: name, file_data: dataUrl, ...(pages && { pages }) } };
    return { type: `${kind}_url`, [`${kind}_url`]: { url: dataUrl } };
  }

  /** The same file with other pages. This one stays as it is, since a turn may have sent it. */
  withPages(pages) {
    return Object.assign(Object.create(Attachment.prototype), this, { pages, sizes: [] });
  }

  /** The server reads formats that browsers do not, such as HEIC and TIFF. Those get a blank in their place. */
  preview({ controls = true } = {}) {
    if (this.kind === "pdf") {
      const link = { href: this.previewUrl, target: "_blank", ariaLabel: `Open ${this.name}` };
      return element("a", { className: "pdf", ...link }, "PDF");
    }
    const view =
      this.kind === "video"
        ? element("video", { src: this.previewUrl, controls, muted: true, ariaLabel: this.name })
        : element("img", { src: this.previewUrl, alt: this.name });
    view.onerror = () => view.replaceWith(blank("No preview", this.sizes[0]));
    return view;
  }

  /** What boxes are drawn on. A browser cannot draw one page of a file, so that is an empty sheet of its shape. */
  backdrop(size) {
    return size.page ? blank(`Page ${size.page}`, size) : this.preview();
  }

  release() {
    URL.revokeObjectURL(this.previewUrl);
    deleteFile(this.id);
  }
}

function kindOf({ name, type }) {
  if (type === PDF || /\.pdf$/i.test(name)) return "pdf";
  return type.startsWith("video/") || VIDEO_NAME.test(name) ? "video" : "image";
}

function blank(text, size) {
  const view = element("div", { className: "blank" }, text);
  if (size) view.style.aspectRatio = `${size.width} / ${size.height}`;
  return view;
}
