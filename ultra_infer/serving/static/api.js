// Calling the server, and spelling the same call for curl.
//
// A request is {path, query, json} or {path, query, file}. Paths are relative, so the page works behind a proxy's prefix.

const KEY_NAME = "ultra-infer-key";
const LONGEST_ARGUMENT = 4000;

/** The server has refused a request. */
export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Keep the API key for as long as this tab is open. */
export function setKey(key) {
  sessionStorage.setItem(KEY_NAME, key);
}

export function hasKey() {
  return sessionStorage.getItem(KEY_NAME) !== null;
}

/** Return the path of one of a model's routes. */
export function modelPath(version, name, route = "") {
  return `${version}/models/${encodeURIComponent(name)}${route && "/"}${route}`;
}

/** Send a request, and return its response if it has succeeded. */
export async function send(request, signal) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY_NAME)}` } : {};
  const body = request.file ?? request.json;
  if (body !== undefined) {
    headers["Content-Type"] = request.file ? "application/octet-stream" : "application/json";
  }

  const response = await fetch(urlOf(request), { method: body === undefined ? "GET" : "POST", headers, body, signal });
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    const id = response.headers.get("x-request-id");
    const message = error?.message ?? error ?? `The server answered ${response.status}.`;
    throw new ServerError(response.status >= 500 && id ? `${message} (request ${id})` : message, response.status);
  }
  return response;
}

export async function getJson(path) {
  return (await send({ path })).json();
}

/** Yield the JSON of each server-sent event in a response. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const events = (pending + piece.value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The connection ended before the answer did.");
}

/** Return a request as a command for a POSIX shell. The key stays out of it. */
export function curlCommand(request) {
  const parts = [`curl ${quoted(urlOf(request))}`];
  if (hasKey()) parts.push('-H "Authorization: Bearer $ULTRA_INFER_API_KEY"');
  if (request.isStream) parts.push("--no-buffer");
  if (request.output) parts.push(`--output ${quoted(request.output)}`);

  if (request.file) {
    parts.push(`--data-binary ${quoted(`@./${request.file.name}`)}`);
  } else {
    parts.push("-H 'Content-Type: application/json'");
    const isLong = request.json.length > LONGEST_ARGUMENT;
    parts.push(isLong ? `--data-binary @- ${hereDocument(request.json)}` : `--data-raw ${quoted(request.json)}`);
  }
  return parts.join(" \\\n  ");
}

function urlOf(request) {
  const url = new URL(request.path, document.baseURI);
  url.search = new URLSearchParams(request.query);
  return url.href;
}

function quoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/** Return a text as a command's standard input, which may be longer than the system allows an argument to be. */
function hereDocument(text) {
  const lines = new Set(text.split("\n"));
  let end = "END";
  while (lines.has(end)) end += "_";
  return `<<'${end}'\n${text}\n${end}`;
}
