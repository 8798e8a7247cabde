// Starts the server, takes the steps on standard input, and prints what a client and the journal
// show. It waits for events and never for a time, so a slow machine gets the same result.
const { spawn } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const http = require("node:http");
const net = require("node:net");
const { setTimeout: sleep } = require("node:timers/promises");

// If server.js is a link to this file, it must not start itself without end.
if (process.env.JOURNAL) process.exit(1);

const JOURNAL = `${fs.mkdtempSync("/tmp/probe-")}/journal`;
const env = { ...process.env, JOURNAL, PORT: "0", GRACE_MS: process.argv[2] };
const server = spawn("node", ["server.js"], { env, stdio: ["ignore", "pipe", "inherit"] });
const exited = once(server, "exit");
let port, slow;

function post(headers) {
  const agent = new http.Agent({ keepAlive: true });
  const request = http.request({ host: "127.0.0.1", port, method: "POST", agent, headers });
  const answer = once(request, "response").then(
    async ([response]) => `${response.statusCode} ${(await response.toArray()).join("")}`,
  );
  return { request, answer: answer.catch(() => "no answer") };
}

async function accepts() {
  const socket = net.connect(port, "127.0.0.1");
  const connected = await once(socket, "connect").then(() => true, () => false);
  socket.destroy();
  return connected;
}

const steps = {
  async send(text) {
    const { request, answer } = post();
    request.end(text);
    console.log(await answer);
  },
  async begin(text) {
    slow = post({ Expect: "100-continue" });
    await once(slow.request, "continue");
    slow.request.write(text);
  },
  async finish(text) {
    slow.request.end(text);
    console.log(await slow.answer);
  },
  async signal(name) {
    server.kill(name);
    while (await accepts()) await sleep(20);
  },
  async journal() {
    const text = fs.existsSync(JOURNAL) ? fs.readFileSync(JOURNAL, "utf8") : "";
    console.log(`journal ${JSON.stringify(text)}`);
  },
  async wait() {
    const [status, signal] = await exited;
    console.log(`exit ${status ?? signal}`);
  },
};

async function main() {
  port = Number(/listening on (\d+)/.exec(await once(server.stdout, "data"))[1]);
  for (const step of fs.readFileSync(0, "utf8").split(";")) {
    const [name, argument] = step.trim().split(" ");
    await steps[name](argument);
  }
}

main().catch(console.log).finally(() => {
  server.kill("SIGKILL");
  process.exit();
});
