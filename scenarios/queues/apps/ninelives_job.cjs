// Reports a job's attempts to ninelives. It uses only Node's own modules.
// The presets put this directory on NODE_PATH, so a job of your own can require it too.

const { once } = require("node:events");
const fs = require("node:fs");
const net = require("node:net");
const path = require("node:path");

const readJsonVariable = (name) => JSON.parse(process.env[name] ?? "{}");

const URL = process.env.NINELIVES_URL;
const OPTIONS = readJsonVariable("NINELIVES_OPTIONS");
// In seconds, by a job's name: its delay, and the interval of the one retry that it asks for.
const DELAYS = readJsonVariable("NINELIVES_DELAYS");
const RETRIES = readJsonVariable("NINELIVES_RETRIES");

/** The job requests another attempt, no sooner than after `seconds`. */
class TryLater extends Error {
  constructor(seconds) {
    super(`retry in ${seconds} s`);
    this.seconds = seconds;
  }
}

/** Report `body` as one attempt of `job`, with a failpoint after its start. Return its result. */
async function attempt(job, body) {
  appendReport(`start ${job}`);
  const connection = net.connect(process.env.NINELIVES_FAILPOINTS);
  connection.write(`the middle of ${job}\n`);
  await once(connection, "readable");
  connection.destroy();
  let result;
  try {
    result = await body();
  } catch (error) {
    appendReport(error instanceof TryLater ? `retry ${job} ${error.seconds}` : `fail ${job}`);
    throw error;
  }
  appendReport(`end ${job}`);
  return result;
}

/** The presets' job. It fails if another attempt has started in the meantime. */
function work(job) {
  const earlierAttemptCount = countReports(`start ${job}`);
  return attempt(job, () => {
    if (countReports(`start ${job}`) > earlierAttemptCount + 1) {
      throw new Error(`another worker has taken ${job}`);
    }
    if (RETRIES[job] && !earlierAttemptCount) throw new TryLater(RETRIES[job]);
  });
}

function appendReport(line) {
  fs.appendFileSync(process.env.NINELIVES_REPORTS, `${line}\n`);
}

function countReports(expectedLine) {
  const directory = path.dirname(process.env.NINELIVES_REPORTS);
  return fs
    .readdirSync(directory)
    .flatMap((name) => fs.readFileSync(path.join(directory, name), "utf8").split("\n"))
    .filter((line) => line === expectedLine).length;
}

module.exports = { DELAYS, OPTIONS, RETRIES, URL, TryLater, attempt, work };
