// Asks a server which digit an image shows: node digit.js IMAGE.json [HOST:PORT]
import { readFileSync } from "node:fs";
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { InferenceService } from "./generated/inferloom/v1/inference_pb.js";
import { DataType } from "./generated/inferloom/v1/tensor_pb.js";

const [file, server = "localhost:8001"] = process.argv.slice(2);
if (!file) {
  console.error("usage: node digit.js IMAGE.json [HOST:PORT]");
  process.exit(2);
}
const { image } = JSON.parse(new TextDecoder().decode(readFileSync(file)));
const pixels = new Float32Array(image.flat(Infinity));

const client = createClient(InferenceService, createGrpcTransport({ baseUrl: `http://${server}` }));
const { outputs } = await client.infer({
  model: "digits",
  inputs: [
    {
      tensorDescriptor: { tensorName: "image", dataType: DataType.FLOAT32, userShape: [1n, 1n, 8n, 8n] },
      data: new Uint8Array(pixels.buffer),
    },
  ],
});

// The bytes lie somewhere inside the reply, and a Float32Array needs them aligned, so they are copied.
const probabilities = new Float32Array(new Uint8Array(outputs[0].data).buffer);
const best = Math.max(...probabilities);
console.log(`${probabilities.indexOf(best)} (${(100 * best).toFixed(1)}%)`);
