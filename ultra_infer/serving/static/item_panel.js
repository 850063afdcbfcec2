// The form for any model that answers one item at a time, beside its result.

import { getJson, modelPath, send } from "./api.js";
import { acceptDrops, element, folded, labelled } from "./dom.js";
import { asQuery, schemaFields } from "./fields.js";
import { previewElements, tensorElements, vectorElements } from "./results.js";

const FILE_PROMPTS = { image: "a picture or a PDF", audio: "a recording", arrays: "an .npz file" };
const FILLERS = { BOOL: false, BYTES: "" };
const MOST_EXAMPLE_VALUES = 1000;

/** Return the panel. `perform` is main.js's, and wraps each request. */
export async function itemPanel(name, taskInterface, perform) {
  const form = element("form", { className: "card" });
  const input = await inputFor(name, taskInterface, () => form.requestSubmit());
  const options = schemaFields(taskInterface.api === "embeddings" ? {} : taskInterface.options);
  const output = element("section", { id: "result", className: "card", ariaLabel: "Result" });
  output.append(element("p", { className: "faint" }, "The result appears here."));

  form.append(...input.elements);
  if (options.elements.length) form.append(folded("Options", element("div", { className: "stack" }, ...options.elements)));
  form.append(element("button", { id: "run" }, "Run"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    perform(async (attempt) => {
      output.replaceChildren(element("p", { className: "faint" }, "No result yet."));
      output.replaceChildren(...(await run(name, taskInterface, input.read(), asQuery(options.values()), attempt)));
    });
  });

  const panel = element("div", { className: "columns" }, form, output);
  if (input.useFile) acceptDrops(panel, input.useFile);
  return panel;
}

/** Send the item to its model's route, and return the elements that show the reply. */
async function run(name, taskInterface, item, query, attempt) {
  if (taskInterface.api === "embeddings") {
    const request = { path: "v1/embeddings", json: JSON.stringify({ model: name, input: item.text }) };
    attempt.showCommand(request);
    return vectorElements(await (await send(request, attempt.signal)).json());
  }
  if (taskInterface.api === "tensors") {
    const request = { path: modelPath("v2", name, "infer"), json: item.json };
    attempt.showCommand(request);
    return tensorElements(await (await send(request, attempt.signal)).json());
  }

  // The preview route takes the same request as the predict route, and adds the drawing.
  const request = { query, file: item.file, json: item.json ?? JSON.stringify({ text: item.text }) };
  const output = taskInterface.gives === "image" && "result.png";
  attempt.showCommand({ ...request, path: modelPath("v1", name, "predict"), output });
  const response = await send({ ...request, path: modelPath("v1", name, "preview") }, attempt.signal);
  const shown = { ...item, isAudio: taskInterface.takes === "audio", isImage: taskInterface.takes === "image" };
  return (await response.json()).previews.flatMap((preview) => previewElements(preview, shown));
}

/** Return the controls for what the task takes, and `read`, which gives their `file`, `text` or `json`. */
async function inputFor(name, taskInterface, submit) {
  const { api, takes, fields, example } = taskInterface;
  if (api === "tensors") return textInput("json", "Request", await exampleRequest(name));
  if (fields) {
    const controls = schemaFields(fields);
    return { elements: controls.elements, read: () => ({ json: JSON.stringify(controls.values()) }) };
  }
  if (takes === "text" || api === "embeddings") return textInput("text", "Text", example ?? "");
  if (takes === "json") return textInput("json", "JSON", JSON.stringify(example ?? {}, null, 2));
  return fileInput(taskInterface, submit);
}

function textInput(key, label, value) {
  const area = element("textarea", { id: "text", rows: 8, value, required: true, spellcheck: key === "text" });
  return {
    elements: [labelled(label, area)],
    read: () => ({ [key]: area.value }),
    useFile: async (file) => (area.value = await file.text()),
  };
}

function fileInput({ takes, suffixes }, submit) {
  let chosen;
  const picker = element("input", { id: "file", type: "file", accept: suffixes.join(",") });
  const fileName = element("strong", { id: "file-name" });
  const prompt = `Drop or choose ${FILE_PROMPTS[takes] ?? "a file"}`;

  function useFile(file) {
    chosen = file;
    fileName.textContent = file.name;
    submit();
  }
  picker.addEventListener("change", () => picker.files.length && useFile(picker.files[0]));

  return {
    elements: [element("label", { className: "drop" }, prompt, fileName, picker)],
    read() {
      if (!chosen) throw new Error("Choose a file first.");
      return { file: chosen };
    },
    useFile,
  };
}

/** Return a request for a bare model, with zeros in each input that is small enough to be edited by hand. */
async function exampleRequest(name) {
  const { inputs } = await getJson(modelPath("v2", name));
  const lines = inputs.map((input) => {
    const shape = input.shape.map((size) => (size < 0 ? 1 : size));
    const count = shape.reduce((product, size) => product * size, 1);
    const data = count > MOST_EXAMPLE_VALUES ? [] : Array(count).fill(FILLERS[input.datatype] ?? 0);
    return `  ${JSON.stringify({ ...input, shape, data })}`;
  });
  return `{"inputs": [\n${lines.join(",\n")}\n]}`;
}
