// Finding the places that an answer points to. A mark is `{label, points}`: one [x, y], or the corners of an outline.

const LABEL = /<\|object_ref_start\|>((?:(?!<\|).)*)<\|object_ref_end\|>\s*/;
const PLACES = /((?:<\|(?:box|quad)_start\|>[^<]*<\|(?:box|quad)_end\|>)+)/;
const REFERENCE = new RegExp(`(?:${LABEL.source})?${PLACES.source}`, "g");
const FLAT_OBJECT = /\{(?:[^{}"]|"(?:[^"\\]|\\.)*")*\}/g;
const POINTS_TAG = /<points?\s([^<>]*)>([^<]*)<\/points?>/g;

/** `text` may be unfinished: only complete marks are returned. */
export function findMarks(text) {
  return [...inTokens(text), ...inJson(text), ...inXml(text)].filter((mark) => mark.points.length);
}

/** The coordinates of the picture's far corner. Qwen2.5-VL counts processed pixels; the other families, to 1000. */
export function extent(units, model, size) {
  const pixels = units === "auto" ? /qwen2[._]5/i.test(model) : units === "pixels";
  return pixels && size ? [size.processed_width, size.processed_height] : [1000, 1000];
}

/** <|object_ref_start|>label<|object_ref_end|><|box_start|>(x1,y1),(x2,y2)<|box_end|>, or a point, or a quad. */
function* inTokens(text) {
  for (const [, label = "", places] of text.matchAll(REFERENCE)) {
    for (const place of places.split("_end|>")) yield { label, points: corners(place.match(/-?[\d.]+/g)?.map(Number)) };
  }
}

/** {"bbox_2d": [x1, y1, x2, y2], "label": "…"}, or "point_2d". */
function* inJson(text) {
  for (const [source] of text.matchAll(FLAT_OBJECT)) {
    let item;
    try {
      item = JSON.parse(source);
    } catch {
      continue;
    }
    yield { label: typeof item.label === "string" ? item.label : "", points: corners(item.bbox_2d ?? item.point_2d) };
  }
}

/** <points x1="…" y1="…" x2="…" y2="…">label</points> */
function* inXml(text) {
  for (const [, attributes, label] of text.matchAll(POINTS_TAG)) {
    for (const [, x, y] of attributes.matchAll(/x\d*="([\d.]+)"\s+y\d*="([\d.]+)"/g)) {
      yield { label, points: corners([Number(x), Number(y)]) };
    }
  }
}

function corners(numbers) {
  if (!Array.isArray(numbers) || !numbers.every(Number.isFinite)) return [];
  const [a, b, c, d, e, f, g, h] = numbers;
  if (numbers.length === 2) return [[a, b]];
  if (numbers.length === 4) return [[a, b], [c, b], [c, d], [a, d]];
  return numbers.length === 8 ? [[a, b], [c, d], [e, f], [g, h]] : [];
}
