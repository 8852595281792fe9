// Requests to the server's API.

const TIMEOUT_S = 10;

// `isRefusal` means that the server answered no. After any other failure, a change may or may not have been made.
const failure = (message, status) => Object.assign(new Error(message), { status, isRefusal: status < 500 });

export function queryString(query) {
  const text = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== "")));
  return text && `?${text}`;
}

// Resolves to the JSON answer, or to null if that is empty.
export async function request(path, { method = "GET", query = {}, body, headers, timeoutS = TIMEOUT_S } = {}) {
  let response, text;
  try {
    response = await fetch(`api/${path}${queryString(query)}`, {
      method,
      headers: { ...headers, "content-type": "application/json" },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(timeoutS * 1000),
    });
    text = await response.text();
  } catch (error) {
    throw failure(error.name === "TimeoutError" ? `The server did not answer within ${timeoutS} seconds.` : "The server cannot be reached.");
  }
  if (response.status === 204) return null;
  const answer = await new Response(text).json().catch(() => null);
  if (response.ok && answer) return answer;
  if (answer?.error) throw failure(answer.error.message, response.status);
  throw failure(`The server answered with status ${response.status}.`, response.status);
}
