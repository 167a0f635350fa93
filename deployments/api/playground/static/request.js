// The body that a turn sends, and what an error about that body means on the page.

const PLACE = /(?:\bat )?messages\[(\d+)\]\.content\[(\d+)\](?:\.\w+)*/g;

export function requestBody({ draft, history, options }) {
  const earlier = history.flatMap((turn) => [userMessage(turn.draft), { role: "assistant", content: turn.reply.text }]);
  return {
    ...options,
    return_boxes: true,
    repetition_detection: "auto",
    skip_special_tokens: false, // later turns must show the model its boxes as it wrote them
    stream: true,
    stream_options: { include_usage: true },
    messages: [...earlier, userMessage(draft)],
  };
}

function userMessage({ text, attachments }) {
  const parts = [...attachments.map(({ part }) => part), ...(text ? [{ type: "text", text }] : [])];
  return { role: "user", content: attachments.length ? parts : text };
}

/** The server speaks of headers and of places in the body. The user knows the page's fields and the files' names. */
export function explain(error, { draft, history }) {
  if (error.needsKey) {
    const problem = error.sentKey ? "The server did not accept the key." : "The server needs a key.";
    return `${problem} Enter it in the API key field of the settings, then press Retry.`;
  }
  const drafts = [...history.map((turn) => turn.draft), draft];
  const nameOf = ([, message, part]) => fileAt(drafts, message / 2, Number(part)); // a turn is two messages
  let message = error.message.replace(PLACE, (...match) => nameOf(match) ?? match[0]);
  const [atFault] = [...(error.param ?? "").matchAll(PLACE)].map(nameOf);
  if (atFault && !message.includes(atFault)) message = `${atFault}: ${message}`;
  return error.status ? `${error.status}: ${message}` : message;
}

function fileAt(drafts, turn, index) {
  const files = drafts[turn]?.attachments;
  if (!files?.[index]) return undefined;
  const { name } = files[index];
  const number = files.filter((file) => file.name === name).length > 1 ? ` (file ${index + 1})` : ""; // as when pasted
  return `“${name}”${number}${turn < drafts.length - 1 ? " in an earlier message" : ""}`;
}
