// Making elements. Texts go in as text nodes, so nothing from a model or a file's name is ever read as HTML.

/** Return a new element with these properties and children. A child that is null or false is left out. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

/** Return a control under its label. */
export function labelled(text, control) {
  return element("label", {}, text, control);
}

/** Return a part of the page that starts folded. */
export function folded(title, ...children) {
  return element("details", {}, element("summary", {}, title), ...children);
}

/** Return a block of text that can be scrolled by keyboard. */
export function textBlock(text) {
  return element("pre", { tabIndex: 0 }, text);
}

/** Call `onFile` with a file that is dropped on the target. */
export function acceptDrops(target, onFile) {
  target.addEventListener("dragover", (event) => {
    event.preventDefault();
    target.classList.add("dragging");
  });
  target.addEventListener("dragleave", () => target.classList.remove("dragging"));
  target.addEventListener("drop", (event) => {
    target.classList.remove("dragging");
    const [file] = event.dataTransfer.files;
    if (file) {
      event.preventDefault();
      onFile(file);
    }
  });
}
