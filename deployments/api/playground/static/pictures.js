// The pictures that the model saw: which file each came from, and how to describe them.

/** Shares a reply's `media` out among the files of its request. A file of pages has an entry for each that was sent. */
export function noteSizes(files, media) {
  let next = 0;
  for (const file of files) {
    const count = media[next]?.page ? countPages(file.pages, media[next].page_count) : 1;
    file.sizes = media.slice(next, (next += count));
  }
}

/** How many pages a list such as "1-3,7,10-" picks. The server has accepted it. */
function countPages(pages, total) {
  const counts = (pages || "1-").split(",").map((range) => {
    const [first, last = /^\s*\d+\s*$/.test(range) ? first : total] = range.match(/\d+/g).map(Number);
    return last - first + 1;
  });
  return counts.reduce((sum, count) => sum + count);
}

export function describe(sizes) {
  const [{ width, height, processed_width, processed_height, frames, lost_frames, page, page_count }] = sizes;
  const tokens = sizes.reduce((sum, size) => sum + size.tokens, 0);
  return [
    page && (sizes.length > 1 ? `${sizes.length} of ${page_count} pages` : `page ${page} of ${page_count}`),
    sizes.length === 1 && `${width}×${height} → ${processed_width}×${processed_height}`,
    frames && `${frames} frames`,
    lost_frames && `${lost_frames} lost to damage`,
    `${tokens.toLocaleString("en")} tokens`,
  ]
    .filter(Boolean)
    .join(" · ");
}
