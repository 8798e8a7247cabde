// Each grader's score, checks and reasons.
import { h } from "./dom.js";
import { brief, counted, fixed } from "./format.js";
import { block, folded, holdsSought, marked, reward, unfold, verdict } from "./widgets.js";

const FIRST_CHECKS = 50;
const FEW_CHECKS = 6;

function listed(checks) {
  const check = ({ name, value, reason }) =>
    h("div.check", verdict(value), h("div", h("span", marked(name)), value % 1 > 0 && h("b", ` ${fixed(value)}`), reason && block(reason)));
  const rest = checks.slice(FIRST_CHECKS);
  return h("div.checks", checks.slice(0, FIRST_CHECKS).map(check),
    rest.length > 0 && unfold(`Show more of ${counted(rest.length, "check")}`, () => listed(rest)));
}

function checks(all) {
  const [failed, passed] = [all.filter((check) => check.value < 1), all.filter((check) => check.value === 1)];
  if (all.length <= FEW_CHECKS) return listed([...failed, ...passed]);
  const isSought = passed.some((check) => holdsSought(check.name + check.reason));
  return [listed(failed), passed.length > 0 && folded(`${counted(passed.length, "check")} passed`, isSought, listed(passed))];
}

function grade({ grader, weight, gate, score, cached, skipped, is_judge: isJudge }) {
  const tags = [isJudge && "judge", gate && "gate", weight !== 1 && `weight ${brief(weight)}`, cached && "cached", score?.timed_out && "timed out"];
  return h("div.grade",
    h("div.grade-head", score && verdict(score.value), h("b", grader), tags.map((tag) => tag && h("span.tag", tag)), reward(score?.value)),
    skipped && block(`Skipped: ${skipped}`, "prose.muted"),
    score?.reason && block(score.reason, isJudge ? "prose" : "mono"),
    score?.checks.length > 0 && checks(score.checks));
}

export function grades({ row, grades: all = [], error = row.error, forfeit }) {
  const scores = Object.entries(row.scores).map(([name, value]) => h("div.grade", h("div.grade-head", h("b", name), reward(value))));
  return h("div.grades",
    error && h("div.aside.fault", h("span.label", "Error, so no reward"), block(error)),
    forfeit && h("div.aside.fault", h("span.label", "Forfeit, so a reward of 0"), block(forfeit)),
    all.length ? all.map(grade) : scores,
    !(error || forfeit || all.length || scores.length) && h("p.empty", "No grade is stored."));
}
