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

async function refresh() {
  const response = await fetch(location.origin + location.pathname + location.search);
  if (!response.ok) throw new Error(`error ${response.status}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const focused = document.activeElement;
  morph(byId("main"), page.getElementById("main"));
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  document.title = page.title;
}

async function follow() {
  const freeze = byId("freeze");
  let isFrozen = false;
  let cost = 0;
  const say = (words, style = "muted") => {
    if (byId("status").textContent !== words) Object.assign(byId("status"), { textContent: words, className: style });
  };
  freeze.onclick = () => {
    isFrozen = !isFrozen;
    freeze.textContent = isFrozen ? "Go live" : "Freeze";
    say(isFrozen ? "Frozen" : "Live");
  };
  if (!byId("main").hasAttribute("data-live")) return;
  freeze.hidden = false;
  say("Live");
  while (byId("main").hasAttribute("data-live")) {
    // However large the store, the database rests for longer than it worked.
    await new Promise((wake) => setTimeout(wake, Math.min(Math.max(700, 4 * cost), 10000)));
    if (isFrozen || document.hidden) continue;
    const began = performance.now();
    try {
      await refresh();
      if (!isFrozen) say("Live");
    } catch (error) {
      say(`Out of date (${error.message}), trying again`, "error");
    }
    cost = performance.now() - began;
  }
  freeze.hidden = true;
  say("Ended");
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
  document.addEventListener("keydown", onKey);
});
