// A conversation with a language model, whose answers are streamed and can be stopped.

import { eventsOf, send } from "./api.js";
import { acceptDrops, element, labelled } from "./dom.js";

const MS_BETWEEN_DRAWINGS = 50;
const NEAR_END_PIXELS = 40;

/** Return the panel. `perform` is main.js's, and wraps each request. */
export function chatPanel(name, taskInterface, perform) {
  const history = [];
  const log = element("div", { id: "messages", className: "messages stack", role: "log", tabIndex: 0, ariaLabel: "Conversation" });
  const message = element("textarea", { id: "message", rows: 2, required: true });
  const picker = element("input", { id: "file", type: "file", accept: "image/*" });
  const sendButton = element("button", { id: "send" }, "Send");
  const stopButton = element("button", { id: "stop", type: "button", disabled: true }, "Stop");
  const clearButton = element("button", { id: "clear", type: "button", className: "quiet" }, "New chat");
  const form = element(
    "form",
    { className: "card" },
    log,
    labelled("Message (Enter sends, Shift+Enter starts a line, Escape stops)", message),
    taskInterface.sees_images && labelled("Picture", picker),
    element("div", { className: "buttons" }, sendButton, stopButton, clearButton),
  );

  function setAnswering(isAnswering) {
    // A button that is disabled loses the focus, which would leave a keyboard's user nowhere.
    if (form.contains(document.activeElement)) message.focus();
    sendButton.disabled = clearButton.disabled = isAnswering;
    stopButton.disabled = !isAnswering;
    log.ariaBusy = String(isAnswering);
  }

  async function takeTurn(attempt) {
    setAnswering(true);
    stopButton.onclick = attempt.stop;
    const text = message.value;
    const answer = new AnswerBubble();
    let question, questionBubble;
    try {
      const pictureUrl = picker.files.length ? await asDataUrl(picker.files[0]) : null;
      question = userMessage(text, pictureUrl);
      questionBubble = userBubble(text, pictureUrl);
      log.append(questionBubble, answer.element);
      log.scrollTop = log.scrollHeight;
      message.value = "";
      await streamAnswer(name, [...history, question], attempt, (delta) => answer.add(delta));
    } finally {
      if (answer.isEmpty) {  // The turn has failed, so the user gets the message back.
        questionBubble?.remove();
        answer.element.remove();
        message.value ||= text;
      } else {
        history.push(question, { role: "assistant", content: answer.text });
        picker.value = "";
      }
      setAnswering(false);
    }
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!sendButton.disabled) perform(takeTurn);
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Escape") stopButton.click();
    if (event.target === message && event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
  clearButton.addEventListener("click", () => {
    history.length = 0;
    log.replaceChildren();
  });
  if (taskInterface.sees_images) {
    acceptDrops(form, (file) => {
      const transfer = new DataTransfer();
      transfer.items.add(file);
      picker.files = transfer.files;
    });
  }
  return form;
}

/** The model's message, as far as it has come. */
class AnswerBubble {
  text = "";
  #reasoning = "";
  #isDrawingDue = false;
  element = element("div", { className: "message assistant" });

  get isEmpty() {
    return this.text === "" && this.#reasoning === "";
  }

  /** Add a piece. A fast model sends more of them than the page could lay out one by one. */
  add(delta) {
    this.#reasoning += delta.reasoning_content ?? "";
    this.text += delta.content ?? "";
    if (!this.#isDrawingDue) setTimeout(() => this.#draw(), MS_BETWEEN_DRAWINGS);
    this.#isDrawingDue = true;
  }

  #draw() {
    this.#isDrawingDue = false;
    const log = this.element.parentElement;
    const followsEnd = log && log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PIXELS;
    this.element.replaceChildren(
      element("p", { className: "text faint" }, this.#reasoning),
      element("p", { className: "text" }, this.text),
    );
    if (followsEnd) log.scrollTop = log.scrollHeight;
  }
}

async function streamAnswer(name, messages, attempt, onDelta) {
  const json = JSON.stringify({ model: name, messages, stream: true });
  const request = { path: "v1/chat/completions", json, isStream: true };
  attempt.showCommand(request);
  for await (const event of eventsOf(await send(request, attempt.signal))) {
    if (event.error) throw new Error(event.error.message);
    onDelta(event.choices[0].delta);
  }
}

function userMessage(text, pictureUrl) {
  if (!pictureUrl) return { role: "user", content: text };
  return { role: "user", content: [{ type: "image_url", image_url: { url: pictureUrl } }, { type: "text", text }] };
}

function userBubble(text, pictureUrl) {
  const picture = pictureUrl && element("img", { src: pictureUrl, alt: "Your picture" });
  return element("div", { className: "message user" }, picture, element("p", { className: "text" }, text));
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
