// Fetches a page with the session's proof, keeps it live, and clears it when the session ends.

import { patch } from "./patch.js";
import { HEADER, dropProof, keepProof, send, storedProof } from "./proof.js";

const WRONG_KEY = "This key is not known here, or has been revoked.";
const NOT_KEPT = "This browser keeps no cookies or storage for this site. Allow both, and sign in again.";
const NO_ANSWER = "The service is not answering. Try again shortly.";

const byId = (id) => document.getElementById(id);
const isSignedIn = () => byId("sign-out") !== null;
const isLive = () => document.querySelector("[data-live], [data-behind]") !== null;
const parse = (text) => new DOMParser().parseFromString(text, "text/html");
const reasonIn = (page) => page?.querySelector("#refusal p")?.textContent;
const sayStale = () => (byId("stale").hidden = false);
const tell = (text) => Object.assign(byId("notice"), { textContent: text, hidden: !text });

let isEmpty = false;
let clearings = 0; // an answer to a request from before the last one must not be shown

function clear() {
  clearings += 1;
  isEmpty = true;
  document.title = "gradserve";
  document.querySelector("main").replaceChildren();
  byId("sign-out")?.remove();
}

function askForKey() {
  byId("sign-in").hidden = false;
  byId("key").focus();
}

// The answer. It has no page if this one has been cleared since it was asked for.
async function ask(address, options) {
  const [proof, asked] = [storedProof(), clearings];
  const reply = await send(address, proof, options);
  const text = await reply.text();
  if (asked !== clearings) return { status: reply.status };
  if (reply.status === 401) {
    dropProof(proof); // which tells the other tabs
    clear();
  }
  return { status: reply.status, page: parse(text) };
}

function show({ status, page }) {
  if (!page) return;
  const isOurs = page.getElementById("stale") !== null; // and not a proxy's
  if (!isOurs || (status >= 500 && !isEmpty)) return sayStale();
  page.querySelector("noscript")?.remove();
  document.title = page.title;
  patch(document.body, page.body);
  if (status === 401) askForKey();
  else if (isEmpty && history.state?.scrollY) scrollTo(0, history.state.scrollY);
  isEmpty = false;
}

const refresh = () => ask(location.href).then(show).catch(sayStale);

function startOver() {
  clear();
  return refresh();
}

async function confirmSession() {
  const answer = await ask("/signed-in").catch(() => null);
  if (answer?.status === 401) show(answer);
}

// Why it failed, if it did.
async function signIn(form) {
  const body = new URLSearchParams(new FormData(form));
  const reply = await send("/sign-in", storedProof(), { method: "POST", body }).catch(() => null);
  if (!reply) return NO_ANSWER;
  if (reply.status === 401) return WRONG_KEY;
  if (!reply.ok) return reasonIn(parse(await reply.text())) ?? NO_ANSWER;
  try {
    if (reply.headers.has(HEADER)) keepProof(reply.headers.get(HEADER));
  } catch {
    return NOT_KEPT;
  }
  await startOver();
  return byId("sign-in") ? NOT_KEPT : null;
}

// The proof goes first, so that the session is of no use even if the service cannot be told.
async function signOut() {
  const proof = storedProof();
  dropProof(proof);
  clear();
  tell("");
  history.replaceState(null, "", "/");
  await send("/sign-out", proof, { method: "POST", keepalive: true }).catch(sayStale);
  await refresh();
}

// What the user must be told, unless the job or the sweep is now canceled.
async function cancel(form) {
  const { subject } = form.dataset;
  const failed = `The ${subject} was not canceled`;
  const answer = await ask(form.action, { method: "POST" }).catch(() => null);
  if (!answer || answer.status >= 500) return `The service did not answer, so the ${subject} may not be canceled. Try again.`;
  if (answer.status === 401) {
    show(answer);
    return `${failed}, because your sign-in had ended.`;
  }
  if (answer.status >= 400) return `${failed}. ${reasonIn(answer.page) ?? ""}`;
  show(answer);
  const status = answer.page?.querySelector("h1 .status")?.textContent;
  return status === "succeeded" || status === "failed" ? `${failed}, because it had already ${status}.` : "";
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (form.id === "sign-out") return signOut();
  if (form.id === "cancel") return tell(await cancel(form));
  const fault = await signIn(form);
  if (fault && byId("refused")) Object.assign(byId("refused"), { textContent: fault, hidden: false });
});

// Another tab has signed in or out.
addEventListener("storage", () => (isSignedIn() || byId("sign-in") || isEmpty) && startOver());

// The back button may bring a page back from memory, whatever has happened since, so it is put away empty.
addEventListener("pagehide", () => isSignedIn() && clear());
addEventListener("pageshow", (event) => event.persisted && (isEmpty || byId("sign-in")) && startOver());

// Such a page would have the filters that were last chosen in it, and not those of its list.
addEventListener("pageshow", (event) => event.persisted && byId("filters")?.reset());

// The browser would restore the place before the page has its content.
addEventListener("scrollend", () => isSignedIn() && history.replaceState({ scrollY }, ""));

async function look() {
  if (isEmpty || (isLive() && !document.hidden)) await refresh();
  else if (isSignedIn()) await confirmSession();
}

// A browser slows or stops the timers of a tab that is out of view.
document.addEventListener("visibilitychange", () => document.hidden || look());

if (byId("sign-in")) {
  if (storedProof()) await startOver();
  else askForKey();
}

let took = 0;
for (;;) {
  const isBusy = isLive() && !document.hidden && document.querySelector(".status.running, .status.queued");
  await new Promise((wake) => setTimeout(wake, Math.max(isBusy ? 1000 : 2000, Math.min(5 * took, 10000))));
  const started = performance.now();
  await look();
  took = performance.now() - started;
}
