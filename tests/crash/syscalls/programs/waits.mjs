// Runs each kind of wait that Node has. test_differential.py describes the argument and the output.
import { execFile, spawnSync } from "node:child_process";
import { once } from "node:events";
import { writeSync } from "node:fs";
import { connect, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { Worker } from "node:worker_threads";

const UNIT_MS = Number(process.argv[2]);
const LONG_MS = 6000 * UNIT_MS;

const readClocks = () => [process.hrtime.bigint(), BigInt(Date.now()) * 1_000_000n];

function reportEvent(label, units, start) {
  const elapsed = readClocks().map((reading, index) => reading - start[index]);
  writeSync(1, `${units} ${elapsed.join(" ")} ${label}\n`);
}

// Lets `wait` time out. With `wake`, it then ends a second wait with it.
async function checkWait(name, wait, wake) {
  let start = readClocks();
  reportEvent(`${name}: ${await wait(2 * UNIT_MS)}`, 2, start);
  if (!wake) return;
  start = readClocks();
  setTimeout(() => {
    reportEvent(`${name}: waking`, 1, start);
    wake();
  }, UNIT_MS);
  reportEvent(`${name}: ${await wait(LONG_MS)}`, 1, start);
}

async function checkTimers() {
  await checkWait("setTimeout", sleep);
  await checkWait("wall-clock deadline", async (timeoutMs) => {
    const deadlineMs = Date.now() + timeoutMs;
    while (Date.now() < deadlineMs) await sleep(deadlineMs - Date.now());
  });
  await checkWait("AbortSignal.timeout", (timeoutMs) =>
    sleep(LONG_MS, null, { signal: AbortSignal.timeout(timeoutMs) }).catch((error) => error.name),
  );
  let start = readClocks();
  clearTimeout(setTimeout(reportEvent, UNIT_MS, "cleared timer", 1, start));
  // They are created in the order of their deadlines, which a delay therefore cannot change.
  await Promise.all(
    [1, 2, 3].map((units) => sleep(units * UNIT_MS).then(() => reportEvent("timer", units, start))),
  );
  start = readClocks();
  await new Promise((resolve) => {
    let count = 0;
    const interval = setInterval(() => {
      reportEvent("setInterval", ++count, start);
      if (count === 3) resolve(clearInterval(interval));
    }, UNIT_MS);
  });
}

async function checkAtomics() {
  const cells = new Int32Array(new SharedArrayBuffer(4));
  await checkWait("Atomics.wait", (timeoutMs) => Atomics.wait(cells, 0, 0, timeoutMs));
  const keepAlive = setTimeout(() => {}, LONG_MS); // waitAsync does not keep the event loop alive.
  await checkWait(
    "Atomics.waitAsync",
    (timeoutMs) => Atomics.waitAsync(cells, 0, 0, timeoutMs).value,
    () => Atomics.notify(cells, 0),
  );
  clearTimeout(keepAlive);
  await checkWait("worker thread", (workerData) => {
    const source = "setTimeout(() => {}, require('node:worker_threads').workerData)";
    return once(new Worker(source, { eval: true, workerData }), "exit");
  });
}

async function checkSocket() {
  const listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  const client = connect(listener.address().port, "127.0.0.1");
  const [[server]] = await Promise.all([once(listener, "connection"), once(client, "connect")]);
  const receive = (timeoutMs) =>
    new Promise((resolve) => {
      client.setTimeout(timeoutMs, () => resolve("timeout")).once("data", resolve);
    });
  await checkWait("socket", receive, () => server.write("data"));
  client.destroy();
  server.destroy();
  listener.close();
}

async function checkChildren() {
  const runSleep = (timeout, durationMs) =>
    once(execFile("sleep", [durationMs / 1000], { timeout }), "exit");
  await checkWait("child that exits", (durationMs) => runSleep(LONG_MS, durationMs));
  await checkWait("child that is killed", (timeoutMs) => runSleep(timeoutMs, LONG_MS));
  await checkWait("spawnSync", (timeout) => {
    return spawnSync("sleep", [LONG_MS / 1000], { timeout }).error.code;
  });
}

process.on("SIGWINCH", () => {}); // Node itself ignores SIGPIPE.
reportEvent("ready", 0, readClocks());
await checkTimers();
await checkAtomics();
await checkSocket();
await checkChildren();
reportEvent("done", 0, readClocks());
