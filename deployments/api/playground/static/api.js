// Talking to the server. The URLs are relative, so the page works under any path prefix.

export const CHAT_URL = new URL("v1/chat/completions", location.href);

/** `status` is that of the response, if it had one that was not a success. `param` is the field at fault. */
class ApiError extends Error {
  constructor({ message, param }, status, sentKey) {
    super(message);
    Object.assign(this, { param, status, sentKey });
    this.needsKey = status === 401;
    this.isRefusal = status === 400 || status === 413;
  }
}

export async function modelName(key) {
  const response = await call(new URL("v1/models", location.href), key);
  return (await response.json()).data[0].id;
}

/** Yields the chunks of a streamed chat completion, and throws unless it ends properly. */
export async function* streamChat(body, key, signal) {
  const response = await call(CHAT_URL, key, { method: "POST", body: JSON.stringify(body), signal });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue; // a comment, or the gap between events
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error);
    yield chunk;
  }
  throw new Error("The connection closed before the answer was complete.");
}

async function call(url, key, options = {}) {
  const headers = new Headers(options.body ? { "Content-Type": "application/json" } : {});
  // A header is made of bytes, and the server compares them with its key's UTF-8.
  if (key) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new Error("The server could not be reached, or it closed the connection.");
  });
  if (!response.ok) throw new ApiError(problem(await response.text()), response.status, key !== "");
  return response;
}

function problem(body) {
  try {
    const { message, param } = JSON.parse(body).error;
    return { message: message ?? body, param };
  } catch {
    return { message: body.slice(0, 500) }; // a proxy's page, perhaps
  }
}

async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
