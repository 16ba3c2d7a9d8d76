// A whole testbed adapter, for Node 26 or newer. From this folder:
//   ninelives testbed run --suite suite --adapter adapter.mjs
import { json } from "node:stream/consumers";
import { isDeepStrictEqual } from "node:util";

const protocol_version = "0.1";
const implementation = { id: "example.node", name: "Example", version: "1.0.0", language: "JavaScript" };

// The implementation under test. This one maps top-level fields, and validates nothing.
function project(record, mapping) {
  const present = Object.entries(mapping.fields).filter(([, from]) => Object.hasOwn(record, from));
  return Object.fromEntries(present.map(([to, from]) => [to, record[from]]));
}

function describe() {
  return {
    kind: "mdbase.testbed.adapter",
    protocol_version,
    implementation,
    profiles: ["data_contracts"],
    roles: ["contract_store", "record_consumer"],
    scenarios: ["core.shared-contract-consumers", "example.shared-view"],
  };
}

// Takes the id, the parameters and the fixtures, and never `expect`.
function run({ scenario: { id, parameters }, fixtures }) {
  const fixture = (kind) => Object.values(fixtures).find((each) => each.kind === kind).value;
  const entries = [];
  const note = (phase, actor, operation, facts) =>
    entries.push({ sequence: entries.length + 1, phase, actor, operation, outcome: "succeeded", facts });

  const [contract, type, record] = ["contract", "type", "record"].map(fixture);
  const mapping = type.implements.find((each) => each.contract === contract.id);
  note("arrange", "contract-store", "contract.load", { contract: contract.id, version: contract.version });
  note("arrange", "contract-store", "type.load", { type: type.name, implements: mapping.contract });

  const readings = parameters.consumers.map((consumer) => {
    const reading = { contract: mapping.contract, view: project(record, mapping) };
    note("act", consumer, "contract-view.read", reading);
    return reading;
  });
  const same = (key) => readings.every((each) => isDeepStrictEqual(each[key], readings[0][key]));
  note("observe", "testbed", "contract-view.compare", {
    consumers: readings.length,
    same_contract: same("contract"),
    same_view: same("view"),
  });
  return { kind: "mdbase.testbed.transcript", protocol_version, scenario_id: id, implementation, entries };
}

const answer = process.argv.at(-1) === "describe" ? describe() : run(await json(process.stdin));
console.log(JSON.stringify(answer));
