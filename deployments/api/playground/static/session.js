// The page's state as plain data, and back.

import { Attachment } from "./attachment.js";
import { Reply } from "./reply.js";
import { loadFile } from "./storage.js";
import { Turn } from "./turn.js";

export function pack(turns, draft) {
  const packDraft = ({ text, attachments }) => ({
    text,
    attachments: attachments.map(({ id, name, pages, sizes }) => ({ id, name, pages, sizes })),
  });
  return {
    draft: packDraft(draft),
    turns: turns.map((turn) => ({
      draft: packDraft(turn.draft),
      history: turn.history.map((earlier) => turns.indexOf(earlier)),
      options: turn.options,
      reply: { ...turn.reply, ending: turn.reply.ending ?? "stopped" }, // leaving the page ends a request
    })),
  };
}

/** `lost` names the files that the browser no longer has. `controls` are those of a `Turn`. */
export async function unpack(state, controls) {
  const saved = [...state.turns.map((turn) => turn.draft), state.draft].flatMap((draft) => draft.attachments);
  const found = new Map();
  const lost = [];
  for (const { id, name } of new Map(saved.map((file) => [file.id, file])).values()) {
    const file = await loadFile(id);
    const attachment = file && (await Attachment.read(file, id).catch(() => null));
    if (attachment) found.set(id, attachment);
    else lost.push(name);
  }
  const unpackDraft = ({ text, attachments }) => ({
    text,
    attachments: attachments
      .filter(({ id }) => found.has(id))
      .map(({ id, pages = "", sizes = [] }) => Object.assign(found.get(id).withPages(pages), { sizes })),
  });
  const turns = [];
  for (const { draft, history, options, reply } of state.turns) {
    const request = { draft: unpackDraft(draft), history: history.map((index) => turns[index]), options };
    turns.push(new Turn(request, Object.assign(new Reply(), reply), controls));
  }
  return { turns, draft: unpackDraft(state.draft), lost };
}
