// The boxes and points that the server found in an answer, on one of the request's pictures.

import { element } from "./dom.js";
import { overlay } from "./overlay.js";

/** A figure, or null if there is nothing to draw or nothing to draw on. */
export function drawing(boxes, files) {
  const pictures = files
    .filter(({ kind }) => kind !== "video")
    .flatMap((file) => file.sizes.map((size) => ({ file, size })));
  if (!boxes.length || !pictures.length) return null;

  const canvas = element("div", { className: "canvas" });
  const choice = element("select", { ariaLabel: "Picture to draw on", hidden: pictures.length < 2 });
  for (const [index, { file, size }] of pictures.entries()) {
    choice.append(new Option(`${index + 1}. ${file.name}${size.page ? `, page ${size.page}` : ""}`));
  }
  choice.selectedIndex = pictures.length - 1; // an answer does not say which picture it means, so the last is assumed
  choice.onchange = () => {
    const { file, size } = pictures[choice.selectedIndex];
    const marks = boxes.map((box) => ({ label: box.label, points: corners(fractions(box, size)) }));
    canvas.replaceChildren(file.backdrop(size), element("div", { className: "marks" }, ...overlay(marks)));
  };
  choice.onchange();
  return element("figure", { className: "drawing" }, canvas, choice);
}

/** `relative` is null if the model counts processed pixels and its pictures differ in size. The user picks one here. */
function fractions({ relative, written }, { processed_width, processed_height }) {
  return relative ?? written.map((value, index) => value / (index % 2 ? processed_height : processed_width));
}

function corners(numbers) {
  const [a, b, c, d, e, f, g, h] = numbers;
  if (numbers.length === 2) return [[a, b]];
  return numbers.length === 4 ? [[a, b], [c, b], [c, d], [a, d]] : [[a, b], [c, d], [e, f], [g, h]];
}
