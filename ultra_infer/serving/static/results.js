// Showing a result. What is drawn follows from the result's shape, and never from the name of its task.

import { element, folded, textBlock } from "./dom.js";

const LONGEST_JSON = 200_000;
const MOST_SCORES = 20;
const CHART = { width: 1200, height: 160 };

/** Return the elements for one preview from the server. `input` has the `file` or the `text` that it is for. */
export function previewElements(preview, input) {
  const { result } = preview;
  const spans = spansIn(result);
  let view = scoreBars(result);
  if (spans && input.isAudio) view = timeline(spans, input.file);
  if (spans && input.text !== undefined) view = highlighted(spans, input.text);

  return [
    preview.page && element("h2", {}, `Page ${preview.page}`),
    preview.picture && element("img", { src: preview.picture, alt: "The result, drawn" }),
    !view && !preview.picture && input.isImage && pictureOf(input.file),
    view ?? (preview.text && textBlock(preview.text)),
    jsonDetails(result),
  ].filter(Boolean);
}

/** Return the elements for a reply of the embeddings route. */
export function vectorElements(reply) {
  const vector = reply.data[0].embedding;
  const canvas = chart("The vector's values");
  requestAnimationFrame(() => drawBars(canvas, vector.map((value) => [Math.min(value, 0), Math.max(value, 0)])));
  const note = reply.truncated.length ? " The text was too long, and was cut." : "";
  const summary = `${vector.length} dimensions, from ${reply.usage.prompt_tokens} tokens.${note}`;
  return [element("p", {}, summary), canvas, jsonDetails(reply)];
}

/** Return the elements for a reply of the infer route. */
export function tensorElements(reply) {
  const lines = reply.outputs.map(({ name, datatype, shape, data }) => {
    const values = data.slice(0, MOST_SCORES).join(", ") + (data.length > MOST_SCORES ? ", …" : "");
    return `${name}: ${datatype} [${shape.join(", ")}]\n${values}`;
  });
  return [textBlock(lines.join("\n\n")), jsonDetails(reply)];
}

function jsonDetails(value) {
  const text = JSON.stringify(value, null, 2);
  return folded("JSON", textBlock(text.length > LONGEST_JSON ? `${text.slice(0, LONGEST_JSON)}\n…` : text));
}

function pictureOf(file) {
  const picture = element("img", { src: URL.createObjectURL(file), alt: "The input" });
  picture.addEventListener("load", () => URL.revokeObjectURL(picture.src));
  picture.addEventListener("error", () => picture.remove());
  return picture;
}

/** Return the first list in a result whose entries each have a `start` and an `end`. */
function spansIn(result) {
  const isSpan = (entry) => typeof entry?.start === "number" && typeof entry?.end === "number";
  return Object.values(result ?? {}).find((value) => Array.isArray(value) && value.length && value.every(isSpan));
}

/** Return a bar for each of a result's `labels` and `scores`, or null if it has no such lists. */
function scoreBars(result) {
  const { labels, scores } = result ?? {};
  const isProbability = (score) => typeof score === "number" && score >= 0 && score <= 1;
  if (!Array.isArray(labels) || !Array.isArray(scores) || !scores.length || !scores.every(isProbability)) return null;

  const cells = scores.slice(0, MOST_SCORES).flatMap((score, index) => [
    element("span", {}, String(labels[index])),
    element("meter", { value: score, ariaHidden: "true" }),
    element("span", {}, score.toFixed(3)),
  ]);
  const rest = scores.length > MOST_SCORES && element("span", { className: "faint" }, `and ${scores.length - MOST_SCORES} more`);
  return element("div", { className: "scores" }, ...cells, rest);
}

/** Return a text with its spans marked. The server counts characters, and not JavaScript's UTF-16 units. */
function highlighted(spans, text) {
  const characters = Array.from(text);
  const paragraph = element("p", { className: "text" });
  let position = 0;
  for (const span of spans.toSorted((first, second) => first.start - second.start)) {
    if (span.start < position) continue;
    const label = span.label !== undefined && element("small", {}, String(span.label));
    paragraph.append(characters.slice(position, span.start).join(""));
    paragraph.append(element("mark", {}, characters.slice(span.start, span.end).join(""), label));
    position = span.end;
  }
  paragraph.append(characters.slice(position).join(""));
  return paragraph;
}

/** Return a recording's waveform and player, with a line for each span that plays it from there. */
function timeline(spans, file) {
  const player = element("audio", { controls: true, src: URL.createObjectURL(file) });
  const canvas = chart("The waveform, with the segments shaded");
  // The server reads more formats than a browser does.
  drawWaveform(canvas, spans, file).catch(() => canvas.remove());

  const cells = spans.flatMap((span) => {
    const button = element("button", { type: "button", className: "quiet" }, `${span.start.toFixed(1)} s`);
    button.addEventListener("click", () => {
      player.currentTime = span.start;
      player.play();
    });
    return [button, element("span", {}, String(span.text ?? span.label ?? ""))];
  });
  return element("div", { className: "stack" }, canvas, player, element("div", { className: "segments" }, ...cells));
}

async function drawWaveform(canvas, spans, file) {
  const audio = await new OfflineAudioContext(1, 1, 8000).decodeAudioData(await file.arrayBuffer());
  const samples = audio.getChannelData(0);
  const ranges = Array.from({ length: CHART.width }, () => [0, 0]);
  samples.forEach((sample, index) => {
    const range = ranges[Math.floor((index / samples.length) * CHART.width)];
    range[0] = Math.min(range[0], sample);
    range[1] = Math.max(range[1], sample);
  });
  drawBars(canvas, ranges);

  const context = canvas.getContext("2d");
  const pixelsPerSecond = CHART.width / audio.duration;
  context.globalAlpha = 0.15;
  for (const { start, end } of spans) {
    context.fillRect(start * pixelsPerSecond + 2, 0, (end - start) * pixelsPerSecond - 4, CHART.height);
  }
}

function chart(description) {
  return element("canvas", { ...CHART, role: "img", ariaLabel: description });
}

/** Draw a bar for each [lowest, highest], around the middle of the canvas. */
function drawBars(canvas, ranges) {
  const context = canvas.getContext("2d");
  const largest = ranges.reduce((most, [lowest, highest]) => Math.max(most, -lowest, highest), Number.EPSILON);
  const scale = CHART.height / 2 / largest;
  const width = CHART.width / ranges.length;
  context.fillStyle = getComputedStyle(canvas).color;
  ranges.forEach(([lowest, highest], index) => {
    context.fillRect(index * width, CHART.height / 2 - highest * scale, width, Math.max((highest - lowest) * scale, 1));
  });
}
