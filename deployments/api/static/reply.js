// An answer as it arrives, with its counts and timings.

export class Reply {
  text = "";
  model = "";
  usage = null;
  ending = null; // a finish reason, "stopped" or "failed"
  error = "";
  #began = performance.now();
  #firstToken = null;
  #lastToken = null;

  add(chunk) {
    this.model = chunk.model;
    this.usage = chunk.usage ?? this.usage;
    const [choice] = chunk.choices;
    if (!choice?.delta.content && !choice?.finish_reason) return;
    this.text += choice.delta.content;
    this.ending = choice.finish_reason;
    this.#lastToken = performance.now();
    this.#firstToken ??= this.#lastToken;
  }

  /** Pairs of a value and its name. The times are the browser's, so they include the upload and the network. */
  figures() {
    const { prompt_tokens: prompt, completion_tokens: answer } = this.usage ?? {};
    const writing = this.#lastToken - this.#firstToken;
    return [
      this.usage && [prompt.toLocaleString("en"), "tokens in"],
      this.usage && [answer.toLocaleString("en"), "out"],
      this.#firstToken && [duration(this.#firstToken - this.#began), "to first token"],
      // Tokens that came in one burst say nothing of the rate.
      answer > 1 && writing >= 20 && [((1000 * (answer - 1)) / writing).toFixed(1), "tokens/s"],
      this.ending && this.#lastToken && [duration(this.#lastToken - this.#began), "in all"],
    ].filter(Boolean);
  }
}

function duration(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
}
