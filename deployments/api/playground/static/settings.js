// The panel of settings, which folds away on a small screen.

const $ = (id) => document.getElementById(id);
const KEPT = ["temperature", "max-tokens", "units"]; // never the key

export class Settings {
  constructor(saved) {
    for (const id of KEPT) $(id).value = saved?.[id] ?? $(id).value;
    $("fold").onclick = () => this.show($("fold").ariaExpanded !== "true");
    $("key").oninput = () => this.markKey(false);
  }

  get key() {
    return $("key").value.trim();
  }

  /** A request's fields. Each has a seed of its own, so that its copy as curl gives the same answer. */
  options() {
    const number = (id) => ($(id).value ? $(id).valueAsNumber : undefined);
    const [seed] = crypto.getRandomValues(new Uint32Array(1));
    const units = Number($("units").value) || $("units").value || undefined;
    return { temperature: number("temperature"), max_tokens: number("max-tokens"), seed, box_units: units };
  }

  /** Whether every value can be sent. If one cannot, the browser points to it and says why. */
  check() {
    const invalid = $("settings").querySelector(":invalid");
    if (invalid) this.show(true);
    return invalid?.reportValidity() ?? true;
  }

  show(open) {
    $("fold").ariaExpanded = String(open);
  }

  markKey(refused) {
    $("key").ariaInvalid = String(refused);
  }

  askForKey() {
    this.show(true);
    this.markKey(true);
    $("key").focus();
  }

  toJSON() {
    return Object.fromEntries(KEPT.map((id) => [id, $(id).value]));
  }
}
