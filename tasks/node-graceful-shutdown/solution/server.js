const http = require("node:http");
const { Journal } = require("./journal");

const journal = new Journal(process.env.JOURNAL ?? "/tmp/readings.log");
let count = 0;
let stopping = false;

const server = http.createServer((request, response) => {
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => {
    journal.add(Buffer.concat(chunks).toString());
    if (stopping) response.setHeader("Connection", "close");
    response.end(`reading ${++count}`);
  });
});

// Longer than the load balancer's own idle timeout.
server.keepAliveTimeout = 600_000;
server.listen(process.env.PORT ?? 8300, "127.0.0.1", () => {
  console.log(`listening on ${server.address().port}`);
});

function stop() {
  if (stopping) return;
  stopping = true;
  let status = 0;
  const deadline = setTimeout(() => {
    status = 1;
    server.closeAllConnections();
  }, Number(process.env.GRACE_MS ?? 10_000));
  server.close(async () => {
    clearTimeout(deadline);
    await journal.flush();
    process.exit(status);
  });
  server.closeIdleConnections();
}

process.on("SIGTERM", stop);
process.on("SIGINT", stop);
