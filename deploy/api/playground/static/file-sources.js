// The three ways in which a user brings files. Each calls `add` with the files.

import { byId } from "./dom.js";

export function onPick(add) {
  const picker = byId("picker");
  byId("pick").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    add(picker.files);
    picker.value = ""; // or the same file could not be picked again
  });
  picker.addEventListener("cancel", () => add([]));
}

export function onPaste(add) {
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs add an image of the text that was copied.
    const isRichText = types.includes("text/plain") && types.includes("text/html");
    if (!files.length || isRichText) return;
    event.preventDefault();
    add(files);
  });
}

export function onDrop(add) {
  let depth = 0; // the pointer enters an element before it leaves the last
  const listen = (type, handle) =>
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      handle(event.dataTransfer);
      document.body.classList.toggle("dropping", depth > 0);
    });
  listen("dragenter", () => depth++);
  listen("dragleave", () => depth--);
  listen("dragover", (transfer) => (transfer.dropEffect = "copy"));
  listen("drop", ({ files }) => {
    depth = 0;
    add(files);
  });
}
