// Answers the server's questions from the data in a report.
import { Refusal, admitter, pageOf } from "./selection.js";

const SLICE = 2000;

export function askReport(report) {
  const transcripts = report.runs.map((run) => new Map(run.transcripts));

  function answer(question, query) {
    const which = query.run === "other" ? report.runs.length - 1 : 0;
    const run = report.runs[which];
    switch (question) {
      case "state":
        return report.runs.map((each) => ({ ...each.state, is_report: true, left_out: each.left_out }));
      case "comparison":
        return report.comparison;
      case "episodes":
        return pageOf(run.rows.filter(admitter(query)), query);
      case "search":
        return search(run.rows, transcripts[which], query);
      case "group":
        return run.rows.filter((row) => row.group === query.id);
      case "episode": {
        const row = run.rows.find((each) => each.id === query.id);
        const shown = transcripts[which].get(query.id);
        return row && { row, ...(shown ?? { missing: "The report had no room for this transcript." }) };
      }
      default:
        return run[question];
    }
  }

  return async (question, query = {}) => {
    try {
      return answer(question, query);
    } catch (error) {
      if (error instanceof Refusal) return { refused: error.message };
      throw error;
    }
  };
}

function search(rows, transcripts, query) {
  const text = query.text.toLowerCase();
  const holds = (value) =>
    typeof value === "string" ? value.toLowerCase().includes(text) : Object.values(value ?? 0).some(holds);
  const slice = rows.slice(query.cursor, query.cursor + SLICE);
  const found = slice.filter(admitter(query)).filter((row) => {
    const { turns, grades, error, forfeit, diff } = transcripts.get(row.id) ?? {};
    return holds([row.id, row.error, turns, grades, error, forfeit, diff]);
  });
  return { rows: found, cursor: query.cursor + slice.length, of: rows.length };
}
