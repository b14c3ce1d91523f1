// Live updates, the theme and keys. Every page also works without this.
"use strict";

const root = document.documentElement;
const byId = (id) => document.getElementById(id);

function remembered(theme) {
  try {
    if (theme) localStorage.setItem("vega-theme", theme);
    return localStorage.getItem("vega-theme");
  } catch {
    return theme;
  }
}

if (remembered()) root.dataset.theme = remembered();

function offerTheme() {
  const isDark = () => (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  const button = byId("theme");
  const label = () => (button.textContent = isDark() ? "Light" : "Dark");
  button.hidden = false;
  button.onclick = () => {
    root.dataset.theme = remembered(isDark() ? "light" : "dark");
    label();
  };
  label();
}

// Changes only what differs, so that focus, selection and scrolling survive an update.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const kind = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;
  const unused = new Map();
  for (const node of old.childNodes) {
    if (!unused.has(kind(node))) unused.set(kind(node), []);
    unused.get(kind(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [unused.get(kind(node))?.shift(), node]);
  for (const node of [...unused.values()].flat()) node.remove();
  pairs.forEach(([kept, node], at) => {
    if (old.childNodes[at] !== (kept ?? node)) old.insertBefore(kept ?? node, old.childNodes[at] ?? null);
    if (kept) morph(kept, node);
  });
}

const PATIENCE = 3000; // a page is out of date once its update is this many milliseconds late
const GIVE_UP = 20000; // a request that hangs is made again after this long
const here = () => location.origin + location.pathname + location.search;

async function refresh() {
  const response = await fetch(here(), { signal: AbortSignal.timeout(GIVE_UP) });
  const isOutage = byId("main").hasAttribute("data-outage");
  if (isOutage && response.status !== 503) return location.replace(here());
  if (!response.ok) throw new Error(response.status === 503 ? "no database" : `error ${response.status}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const focused = document.activeElement;
  morph(byId("main"), page.getElementById("main"));
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  document.title = page.title;
}

// The status goes by the age of what is shown, so it needs no answer from a server that hangs.
async function follow() {
  const freeze = byId("freeze");
  const isLive = () => byId("main").hasAttribute("data-live");
  let isFrozen = false;
  let shownAt = Date.now();
  let rest = 700;
  let problem = byId("main").hasAttribute("data-outage") ? "no database" : null;
  let wake = () => {};

  function tell() {
    const age = Date.now() - shownAt;
    const isStale = isLive() && !isFrozen && (problem !== null || age > rest + PATIENCE);
    const stale = `Out of date (${problem ?? "no answer"}), trying again`;
    const words = !isLive() ? "Ended" : isFrozen ? "Frozen" : isStale ? stale : "Live";
    const className = isStale ? "error" : "muted";
    if (byId("status").textContent !== words) Object.assign(byId("status"), { textContent: words, className });
    root.classList.toggle("stale", isStale);
    freeze.hidden = !isLive();
    freeze.textContent = isFrozen ? "Go live" : "Freeze";
  }

  if (!isLive()) return;
  freeze.onclick = () => {
    isFrozen = !isFrozen;
    wake();
    tell();
  };
  document.addEventListener("visibilitychange", () => wake());
  const teller = setInterval(tell, 500);
  tell();
  while (isLive()) {
    await new Promise((resolve) => setTimeout((wake = resolve), rest));
    if (isFrozen || document.hidden) continue;
    const began = Date.now();
    try {
      await refresh();
      problem = null;
      shownAt = Date.now();
      // However large the store, the database rests for longer than it worked.
      rest = Math.min(Math.max(700, 4 * (shownAt - began)), 5000);
    } catch (error) {
      problem = error.name === "Error" ? error.message : "no answer";
    }
    tell();
  }
  clearInterval(teller);
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select, textarea")) return;
  if (event.key === "/") {
    event.preventDefault();
    byId("search").focus();
  } else if (event.key === "Escape") {
    byId("back")?.click();
  } else if (event.key === "j" || event.key === "k") {
    const rows = [...document.querySelectorAll("[data-row]")];
    const at = rows.indexOf(event.target.closest("[data-row]"));
    rows[at < 0 ? 0 : at + (event.key === "j" ? 1 : -1)]?.querySelector("a").focus();
  }
}

document.addEventListener("DOMContentLoaded", () => {
  offerTheme();
  follow();
  document.querySelector("[data-goes-on] form")?.submit();
  document.addEventListener("keydown", onKey);
});

// After Back, a browser would show what was last typed beside the list that was there before.
addEventListener("pageshow", () => document.querySelectorAll("form[autocomplete=off]").forEach((form) => form.reset()));
