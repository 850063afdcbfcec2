// A form's controls, made from the JSON schemas of a task's fields or options.

import { element, labelled } from "./dom.js";

/**
 * Return a control for each schema, and a function that gives the values which the user has set.
 * A control that is left empty shows the default, and sends nothing.
 */
export function schemaFields(schemas) {
  const fields = Object.entries(schemas).map(([name, schema]) => ({ name, schema, control: controlFor(schema) }));
  return {
    elements: fields.map(({ name, control }) => labelled(name, control)),
    values() {
      const filled = fields.filter(({ control }) => control.value !== "");
      return Object.fromEntries(filled.map(({ name, schema, control }) => [name, valueOf(schema, control.value)]));
    },
  };
}

/** Return the values as the texts of a query. */
export function asQuery(values) {
  return Object.entries(values).map(([name, value]) => [name, asText(value)]);
}

function controlFor(schema) {
  const kinds = kindsOf(schema);
  const usual = schema.default === null || schema.default === undefined ? "" : asText(schema.default);
  const title = schema.description ?? "";

  const choices = kinds.map((kind) => (kind.type === "boolean" ? [true, false] : kind.enum));
  if (choices.every(Boolean)) {
    const options = choices.flat().map((choice) => element("option", {}, asText(choice)));
    return element("select", { title }, element("option", { value: "" }, usual && `(${usual})`), ...options);
  }
  if (kinds.every((kind) => kind.type === "number" || kind.type === "integer")) {
    const step = kinds.some((kind) => kind.type === "number") ? "any" : "1";
    return element("input", { type: "number", step, placeholder: usual, title });
  }
  return element("input", { type: "text", placeholder: usual, title });
}

/** Return the schemas of which a value may fit any, without the one for null. */
function kindsOf(schema) {
  return (schema.anyOf ?? [schema]).filter((kind) => kind.type !== "null");
}

function valueOf(schema, text) {
  if (kindsOf(schema).every((kind) => kind.type === "string")) return text;
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}
