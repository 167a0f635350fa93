// An answer as it arrives, with its counts and timings.

export class Reply {
  text = "";
  reasoning = "";
  boxes = [];
  model = "";
  usage = null;
  ending = null; // a finish reason, "stopped" or "failed"
  error = "";
  firstTokenMs = null; // since the request began
  lastTokenMs = null;
  #began = performance.now();

  add(chunk) {
    this.model = chunk.model;
    this.usage = chunk.usage ?? this.usage;
    const [choice] = chunk.choices;
    const text = choice?.delta.content ?? "";
    const reasoning = choice?.delta.reasoning ?? choice?.delta.reasoning_content ?? ""; // two names for one text
    if (!text && !reasoning && !choice?.finish_reason) return;
    this.text += text;
    this.reasoning += reasoning;
    this.boxes = choice.boxes ?? [];
    this.ending = choice.finish_reason;
    this.lastTokenMs = performance.now() - this.#began;
    this.firstTokenMs ??= this.lastTokenMs;
  }

  /** Pairs of a value and its name. The times are the browser's, so they include the upload and the network. */
  figures() {
    const { prompt_tokens: prompt, completion_tokens: answer } = this.usage ?? {};
    const writing = this.lastTokenMs - this.firstTokenMs;
    return [
      this.usage && [prompt.toLocaleString("en"), "tokens in"],
      this.usage && [answer.toLocaleString("en"), "out"],
      this.firstTokenMs && [duration(this.firstTokenMs), "to first token"],
      // Tokens that came in one burst say nothing of the rate.
      answer > 1 && writing >= 20 && [((1000 * (answer - 1)) / writing).toFixed(1), "tokens/s"],
      this.ending && this.lastTokenMs && [duration(this.lastTokenMs), "in all"],
    ].filter(Boolean);
  }
}

function duration(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
}
