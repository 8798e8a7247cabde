const { appendFile } = require("node:fs/promises");

const BATCH = 100;

class Journal {
  #pending = [];
  #writing = Promise.resolve();

  constructor(path) {
    this.path = path;
    setInterval(() => this.flush(), 300_000);
  }

  add(line) {
    this.#pending.push(`${line}\n`);
    if (this.#pending.length >= BATCH) this.flush();
  }

  flush() {
    const text = this.#pending.splice(0).join("");
    this.#writing = this.#writing.then(() => appendFile(this.path, text));
    return this.#writing;
  }
}

module.exports = { Journal };
