// Answers each request by charging a card, with fetch.
import { createServer } from "node:http";

createServer(async (request, response) => {
  const charge = await fetch(`${process.env.PAYMENTS_URL}/charges`, { method: "POST", body: "{}" });
  response.end(await charge.text());
}).listen(Number(process.argv[2]));
