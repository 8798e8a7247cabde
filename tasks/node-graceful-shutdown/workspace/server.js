const http = require("node:http");
const { Journal } = require("./journal");

const journal = new Journal(process.env.JOURNAL ?? "/tmp/readings.log");
let count = 0;

const server = http.createServer((request, response) => {
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => {
    journal.add(Buffer.concat(chunks).toString());
    response.end(`reading ${++count}`);
  });
});

// Longer than the load balancer's own idle timeout.
server.keepAliveTimeout = 600_000;
server.listen(process.env.PORT ?? 8300, "127.0.0.1", () => {
  console.log(`listening on ${server.address().port}`);
});
