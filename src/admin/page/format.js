// Figures as text. One that is not known is a dash, never a zero.

/**
 * @param {(value: number) => string} write
 * @returns {(value: Figure | undefined) => string}
 */
const known = (write) => (value) => (typeof value === "number" ? write(value) : "–");

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = known((value) => value.toLocaleString("en", { maximumFractionDigits: 0 }));
export const rate = known((value) => (value < 10 ? value.toFixed(1) : compact.format(value)));
export const percent = known((share) => `${(share * 100).toFixed(share > 0 && share < 0.01 ? 2 : 0)}%`);
export const millis = known((ms) =>
  ms < 1000 ? `${threeDigits.format(ms)} ms` : `${threeDigits.format(ms / 1000)} s`,
);
export const seconds = known((value) => millis(value * 1000));
/** The configuration names no currency. */
export const money = known((value) => (value < 100 ? value.toFixed(2) : count(value)));
/**
 * An exact amount, cut to its cents, or below 1 to three digits. It is never rounded up to a budget that is not spent.
 * @param {Amount} exact
 */
export const amount = (exact) => /^0\.0*[1-9]\d{0,2}|^\d+\.\d\d/.exec(exact)?.[0] ?? exact;

/**
 * @param {number} number
 * @param {string} noun
 */
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {string} replica */
export const short = (replica) => replica.replace(/^https?:\/\//, "");
