// A picture and a question that even the demo's toy model can answer.

import { element } from "./dom.js";

export function sample() {
  const canvas = element("canvas", { width: 448, height: 448 });
  const pen = canvas.getContext("2d");
  const shapes = {
    "#f0f0f0": "M0 0h448v448h-448z",
    "#2350d7": "M36 36h156v156h-156z",
    "#d72323": "M252 120a82 82 0 0 0 164 0a82 82 0 0 0 -164 0z",
    "#23a03c": "M250 418h168l-84 -168z",
  };
  for (const [colour, path] of Object.entries(shapes)) {
    pen.fillStyle = colour;
    pen.fill(new Path2D(path));
  }
  // Not `toBlob`, which waits until the browser is idle: the question could be sent without the picture.
  const bytes = Uint8Array.from(atob(canvas.toDataURL().split(",")[1]), (character) => character.charCodeAt(0));
  return { file: new File([bytes], "shapes.png", { type: "image/png" }), question: "Where is the red circle?" };
}
