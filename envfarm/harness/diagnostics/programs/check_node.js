// Prints the syntax errors in JavaScript files. It compiles them, and runs none.
// `node --check` takes one file a process, so it is started only to place a module's error.
const fs = require("fs");
const vm = require("vm");

const IS_MODULE = /^\s*(import\s*[\w{*"']|export\s)/m;

function failure(compile) {
  try {
    compile();
    return null;
  } catch (error) {
    return error;
  }
}

// Node's report is "NAME:LINE", the line itself, carets under the fault, and then the message.
function report(path, message, trace) {
  const place = /^(?:source|\[stdin\]):(\d+)\n.*\n([ \t]*)(\^?)/m.exec(trace);
  const [line, column] = place ? [place[1], place[3] ? place[2].length + 1 : 1] : [1, 1];
  console.log(`${path}:${line}:${column}: error: ${message} [SyntaxError]`);
}

function check(path) {
  const source = fs.readFileSync(path, "utf8").replace(/^\ufeff/, "").replace(/^#!.*/, "");
  const asScript = failure(() => vm.compileFunction(source, [], { filename: "source" }));
  if (!asScript && !path.endsWith(".mjs")) return;
  const asModule = path.endsWith(".cjs") ? asScript : failure(() => new vm.SourceTextModule(source));
  if (!asModule) return;
  if (path.endsWith(".cjs") || !(path.endsWith(".mjs") || IS_MODULE.test(source))) {
    return report(path, asScript.message, asScript.stack);
  }
  const options = ["--input-type=module", "--check"];
  const { stderr } = require("child_process").spawnSync(process.execPath, options, { input: source });
  report(path, asModule.message, String(stderr));
}

for (const path of process.argv.slice(1)) {
  const error = failure(() => check(path));
  if (error) console.log(`${path}:1:1: error: cannot be checked: ${error.message}`);
}
