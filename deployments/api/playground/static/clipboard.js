// Copying text, also on plain http, where `navigator.clipboard` does not exist.

/** Resolves to whether it worked. Safari copies only while something is selected, so `source` briefly is. */
export async function copy(text, source) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    getSelection().selectAllChildren(source);
    const copied = document.execCommand("copy");
    getSelection().removeAllRanges();
    document.removeEventListener("copy", fill);
    return copied;
  }
}
