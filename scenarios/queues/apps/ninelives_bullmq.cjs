// The bullmq preset's worker and producer.

const { createRequire } = require("node:module");
const { DELAYS, OPTIONS, RETRIES, URL, work } = require("./ninelives_job.cjs");
const { requireFromProject, runCommand } = require("./ninelives_node.cjs");

const QUEUE = "jobs";
const connection = { url: URL };

runCommand("bullmq", {
  // From release 6 on, the Redis client is a dependency of the project's own.
  inspect: () => createRequire(requireFromProject.resolve("bullmq"))("ioredis"),
  work({ Worker }) {
    const worker = new Worker(QUEUE, (job) => work(job.id), { ...OPTIONS, connection });
    worker.on("error", console.error);
  },
  enqueue({ Queue }, job) {
    const queue = new Queue(QUEUE, { connection, prefix: OPTIONS.prefix ?? "bull" });
    return queue.add("work", null, {
      jobId: job,
      attempts: 3,
      delay: 1000 * (DELAYS[job] ?? 0),
      backoff: 1000 * (RETRIES[job] ?? 0),
    });
  },
});
