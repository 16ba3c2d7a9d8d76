// The graphile-worker preset's migration, worker and producer.

const { DELAYS, OPTIONS, URL, work } = require("./ninelives_job.cjs");
const { runCommand } = require("./ninelives_node.cjs");

const options = { ...OPTIONS, connectionString: URL };

runCommand("graphile-worker", {
  migrate: ({ runMigrations }) => runMigrations(options),
  async work({ run }) {
    const taskList = { work: (payload) => work(payload.job) };
    const runner = await run({ ...options, taskList, parsedCronItems: [] });
    await runner.promise;
  },
  async enqueue({ makeWorkerUtils }, job) {
    const utils = await makeWorkerUtils(options);
    const runAt = DELAYS[job] && new Date(Date.now() + 1000 * DELAYS[job]);
    await utils.addJob("work", { job }, { runAt });
  },
});
