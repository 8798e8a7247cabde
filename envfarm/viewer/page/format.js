// Numbers as text. What is not finite arrives as the string "NaN" or "Infinity", and stays that.

const GROUPED = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

const finite = (format) => (value) => (Number.isFinite(value) ? format(value) : String(value ?? "–"));

export const count = finite((value) => GROUPED.format(value));
export const percent = finite((value) => `${Math.round(100 * value)}%`);
export const signed = finite((value) => (value > 0 ? "+" : value < 0 ? "−" : "") + fixed(Math.abs(value)));

/** A reward that is not quite 0 or 1 never reads as one. */
export const fixed = finite((value) => {
  let digits = 2;
  while (digits < 4 && !Number.isInteger(value) && Number.isInteger(+value.toFixed(digits))) digits++;
  return value.toFixed(digits);
});

export const brief = finite((value) => {
  const size = Math.abs(value);
  if (size >= 1e6 || (size && size < 1e-3)) return value.toExponential(1).replace(".0e", "e").replace("+", "");
  return size >= 1000 ? count(value) : String(Number(value.toPrecision(3)));
});

export const clock = finite((value) => {
  const whole = Math.round(Math.max(0, value));
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const two = (part) => String(part).padStart(2, "0");
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}`;
});

export const seconds = finite((value) => (value < 100 ? `${value.toFixed(1)} s` : clock(value)));

export function counted(amount, noun) {
  return `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

export function sum(values) {
  return values.reduce((total, value) => total + (Number.isFinite(value) ? value : 0), 0);
}
