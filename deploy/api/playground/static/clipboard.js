// `navigator.clipboard` is missing over plain HTTP, which is how a phone on the LAN connects.

/** Copies `text`, which `source` shows. Returns whether the browser allowed it. */
export function copyText(text, source) {
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", fill);
  getSelection().selectAllChildren(source); // Safari copies only while something is selected
  const isCopied = document.execCommand("copy");
  getSelection().removeAllRanges();
  document.removeEventListener("copy", fill);
  return isCopied;
}
