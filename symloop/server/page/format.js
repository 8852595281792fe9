// Numbers, money and times as text.

const inDollars = (usd, least, most = least) =>
  Number(usd).toLocaleString("en-US", { style: "currency", currency: "USD", minimumFractionDigits: least, maximumFractionDigits: most });

// One format for amounts that are shown together, so that their decimal points line up.
export function dollarFormat(amounts) {
  const digits = amounts.some((usd) => Math.abs(usd) >= 10) || amounts.every((usd) => !Number(usd)) ? 2 : 4;
  return (usd) => {
    if (usd == null) return "no price";
    const smallest = 10 ** -digits;
    if (usd > 0 && usd < smallest / 2) return `<${inDollars(smallest, digits)}`;
    return inDollars(Math.abs(usd) < smallest / 2 ? 0 : usd, digits);
  };
}

// An amount on its own, such as a limit.
export const dollars = (usd) => (usd == null ? "no price" : inDollars(usd, 2, Math.abs(usd) < 10 ? 4 : 2));

export const count = (number) => (number == null ? "unknown" : number.toLocaleString("en-US"));

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

// An amount in the units that `limit` has: dollars, tokens or both.
export const inUnitsOf = (limit, { usd, tokens }, format = dollars) =>
  [limit.usd != null && format(usd), limit.tokens != null && counted(tokens, "token")].filter((part) => part).join(" and ");

export const size = (bytes) => (bytes < 2 ** 20 ? `${count(Math.ceil(bytes / 2 ** 10))} KiB` : `${count(Math.round(bytes / 2 ** 20))} MiB`);

export const words = (label) => label.replaceAll("_", " ");

export const capitalized = (text) => text[0].toUpperCase() + text.slice(1);

export const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const utcDay = (date) => new Date(date).toLocaleDateString("en-US", { month: "short", day: "numeric", timeZone: "UTC" });

export function resetTime(seconds) {
  if (seconds == null) return "It does not reset.";
  const minutes = Math.max(1, Math.round((seconds - Date.now() / 1000) / 60));
  const [amount, unit] = minutes < 90 ? [minutes, "minute"] : minutes < 48 * 60 ? [minutes / 60, "hour"] : [minutes / (24 * 60), "day"];
  return `Resets in ${counted(Math.round(amount), unit)}, on ${moment(seconds)}.`;
}
