// The tests' oracle: prints, as a JSON line each, what @stacks/transactions reads in a gzipped file's hex lines.
// Usage: node decode.js args|post-conditions FILE
import { readFileSync } from "node:fs";
import { gunzipSync } from "node:zlib";
import { BytesReader, deserializeCV, deserializePostConditionWire, wireToPostCondition } from "@stacks/transactions";

const [kind, file] = process.argv.slice(2);

/** @type {(key: string, value: unknown) => unknown} */
const exact = (_key, value) => (typeof value === "bigint" ? value.toString() : value);

for (const line of gunzipSync(readFileSync(file)).toString().trim().split(/\s+/)) {
  // A list of post-conditions follows the byte of their mode.
  const reader = new BytesReader(kind === "args" ? line : line.slice(2));
  const item = () => (kind === "args" ? deserializeCV(reader) : wireToPostCondition(deserializePostConditionWire(reader)));
  console.log(JSON.stringify(Array.from({ length: reader.readUInt32BE() }, item), exact));
}
