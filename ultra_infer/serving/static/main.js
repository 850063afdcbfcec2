// The frame of the page: the key, the choice of a model, its facts, and what is shown around each request.

import { curlCommand, getJson, hasKey, modelPath, setKey } from "./api.js";
import { chatPanel } from "./chat_panel.js";
import { element } from "./dom.js";
import { itemPanel } from "./item_panel.js";

const RETRY_MS = 2000;
const byId = (id) => document.getElementById(id);
const modelChoice = byId("model");

/** Aborting this ends the request that is under way. */
let controller = new AbortController();

/** List the models, and go on doing so while the server is loading more. */
async function listModels() {
  const isComplete = (await fetch("v2/health/ready")).ok;
  const { data: models } = await getJson("v1/models");
  byId("key-form").hidden = true;
  byId("model-choice").hidden = !models.length;

  const listed = new Set(Array.from(modelChoice.options, (option) => option.value));
  for (const { id } of models.filter((model) => !listed.has(model.id))) {
    modelChoice.append(element("option", { value: id, selected: `#${encodeURIComponent(id)}` === location.hash }, id));
  }
  if (!models.length) byId("status").textContent = "No model is loaded yet.";
  if (models.length && !listed.size) await openModel();
  if (!isComplete || !models.length) setTimeout(() => listModels().catch(showError), RETRY_MS);
}

async function openModel() {
  const name = modelChoice.value;
  controller.abort();
  controller = new AbortController();
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  byId("panel").replaceChildren();
  byId("command").hidden = true;
  byId("status").textContent = byId("error").textContent = "";
  byId("time").textContent = "–";

  const [taskInterface] = await Promise.all([getJson(modelPath("v1", name, "interface")), showFacts(name)]);
  const makePanel = taskInterface.api === "chat" ? chatPanel : itemPanel;
  const panel = await makePanel(name, taskInterface, perform);
  if (name === modelChoice.value) byId("panel").replaceChildren(panel);
}

async function showFacts(name) {
  const model = await getJson(modelPath("v1", name));
  if (name !== modelChoice.value) return;
  for (const fact of ["task", "backend", "device", "precision"]) byId(fact).textContent = model[fact];
  byId("verdict").textContent = model.verification?.status ?? "not checked";
  byId("verdict").title = model.verification?.detail ?? "";
  byId("facts").hidden = false;
}

/** Run a panel's request, in place of any earlier one, and show its command, its time and its error. */
async function perform(work) {
  controller.abort();
  const own = (controller = new AbortController());
  byId("status").textContent = "Running…";
  byId("error").textContent = "";
  byId("time").textContent = "–";

  const start = performance.now();
  let failure;
  try {
    await work({ signal: own.signal, stop: () => own.abort(), showCommand });
  } catch (error) {
    failure = error;
  }
  if (own !== controller) return;

  byId("status").textContent = own.signal.aborted ? "Stopped." : "";
  if (failure && !own.signal.aborted) {
    showError(failure);
    return;
  }
  const milliseconds = performance.now() - start;
  byId("time").textContent = milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
  await showFacts(modelChoice.value).catch(showError); // The first request may have brought the verdict.
}

function showCommand(request) {
  byId("curl").textContent = curlCommand(request);
  byId("copy").textContent = "Copy";
  byId("command").hidden = false;
}

function showError(error) {
  if (error.status === 401) {
    byId("error").textContent = hasKey() ? "That is not this server's key." : "";
    byId("key-form").hidden = false;
    byId("key").focus();
  } else {
    byId("error").textContent = error.message;
  }
}

modelChoice.addEventListener("change", () => openModel().catch(showError));

byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("error").textContent = "";
  try {
    await listModels();
    modelChoice.focus();
  } catch (error) {
    byId("key-form").hidden = false;
    showError(error);
  }
});

byId("copy").addEventListener("click", async () => {
  getSelection().selectAllChildren(byId("curl"));
  // Over plain HTTP from another machine, a page has no clipboard. The selection is then ready for Ctrl+C.
  await navigator.clipboard?.writeText(byId("curl").textContent);
  byId("copy").textContent = navigator.clipboard ? "Copied" : "Selected";
});

// A file that is dropped beside the form would otherwise replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
}

listModels().catch(showError);
