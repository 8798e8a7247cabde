// Each grader's score, checks and reasons.
import { h } from "./dom.js";
import { brief, counted, fixed } from "./format.js";
import { block, folded, holdsSought, marked, reward, unfold, verdict } from "./widgets.js";

const FIRST_CHECKS = 50;
const FEW_CHECKS = 6;

/** A criterion may be a penalty, which is bad when it holds. So it is neither passed nor failed. */
function answer(value) {
  return h("span.tag.answer", value === 1 ? "yes" : value ? "partly" : "no");
}

function listed(checks, isJudge) {
  const check = ({ name, value, reason }) =>
    h("div.check", (isJudge ? answer : verdict)(value),
      h("div", h("span", marked(name)), value % 1 > 0 && h("b", ` ${fixed(value)}`), reason && block(reason, isJudge ? "prose" : "mono")));
  const rest = checks.slice(FIRST_CHECKS);
  return h("div.checks", checks.slice(0, FIRST_CHECKS).map(check),
    rest.length > 0 && unfold(`Show more of ${counted(rest.length, "check")}`, () => listed(rest, isJudge)));
}

function checks(all, isBrief) {
  const [failed, passed] = [all.filter((check) => check.value < 1), all.filter((check) => check.value === 1)];
  if (all.length <= FEW_CHECKS && !isBrief) return listed([...failed, ...passed]);
  const isSought = passed.some((check) => holdsSought(check.name + check.reason));
  return [listed(failed), passed.length > 0 && folded(`${counted(passed.length, "check")} passed`, isSought, listed(passed))];
}

function grade({ grader, weight, gate, score, cached, skipped, is_judge: isJudge }, isBrief) {
  const tags = [isJudge && "judge", gate && "gate", weight !== 1 && `weight ${brief(weight)}`, cached && "cached", score?.timed_out && "timed out"];
  return h("div.grade",
    h("div.grade-head", score && verdict(score.value), h("b", grader), tags.map((tag) => tag && h("span.tag", tag)), reward(score?.value)),
    skipped && block(`Skipped: ${skipped}`, "prose.muted"),
    score?.reason && block(score.reason, isJudge ? "prose" : "mono"),
    score?.checks.length > 0 && (isJudge ? listed(score.checks, isJudge) : checks(score.checks, isBrief)));
}

/** `isBrief` folds every check that passed. */
export function grades({ row, grades: all = [], error = row.error, forfeit, agent }, { isBrief } = {}) {
  const scores = Object.entries(row.scores).map(([name, value]) => h("div.grade", h("div.grade-head", h("b", name), reward(value))));
  return h("div.grades",
    error && h("div.aside.fault", h("span.label", "Error, so no reward"), block(error)),
    forfeit && h("div.aside.fault", h("span.label", "Forfeit, so a reward of 0"), block(forfeit)),
    agent && folded(agent.status === null ? "The agent did not exit by itself" : `The agent exited with ${agent.status}`,
      Boolean(agent.status), block(agent.output || "It printed nothing.", "mono")),
    all.length ? all.map((each) => grade(each, isBrief)) : scores,
    !(error || forfeit || all.length || scores.length) && h("p.empty", "No grade is stored."));
}
