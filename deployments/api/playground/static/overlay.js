// Drawing marks on a picture.

import { element } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const COLOURS = ["#ffd60a", "#4cf0ff", "#ff8ad8", "#8cff66", "#ffa552", "#c3b1ff"];

/** Elements to lay over a picture. A mark's points are fractions of it. Marks with one label share a colour. */
export function overlay(marks) {
  const labels = [...new Set(marks.map((mark) => mark.label))];
  return marks.map(({ label, points }) => {
    const percents = points.map((point) => point.map(percent));
    const [left, top] = [0, 1].map((axis) => Math.min(...percents.map((point) => point[axis])));
    const anchor = element("span", { className: points.length === 1 ? "anchor point" : "anchor" });
    anchor.classList.toggle("leftward", left > 70);
    anchor.classList.toggle("downward", top < 8);
    Object.assign(anchor.style, { left: `${left}%`, top: `${top}%` });
    if (label) anchor.append(element("span", { className: "label" }, label));

    const mark = element("div", { className: "mark" }, ...(points.length > 1 ? [outline(percents)] : []), anchor);
    mark.style.color = COLOURS[labels.indexOf(label) % COLOURS.length];
    return mark;
  });
}

function percent(fraction) {
  return Math.min(Math.max(100 * fraction, 0), 100);
}

function outline(percents) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 100 100");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.appendChild(document.createElementNS(SVG, "polygon")).setAttribute("points", percents.join(" "));
  return svg;
}
