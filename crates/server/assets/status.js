// The status page. Whatever the server says goes in as text nodes, never as markup.

/**
 * @typedef {object} Report
 * @property {boolean} ok
 * @property {string} state
 * @property {?string} reason
 * @property {?number} last_delivered_height
 * @property {?number} scanned_height
 * @property {?number} finalized_height
 * @property {?number} tip_height
 * @property {?number} blocks_behind
 * @property {?number} time_left_s
 * @property {number} uptime_s
 * @property {number} events
 * @property {number} rejects
 * @property {number} events_per_s
 * @property {{height: number, events: number, at_uptime_s: number}[]} forks
 * @property {Record<string, {state: string, scanned_height: ?number}>} tables
 * @property {Record<string, {backlog: number, delivered: number, reason: ?string}>} hooks
 * @property {{archived_height: ?number, reason: ?string}} [archive]
 *
 * @typedef {{name: string, requests: number, failures: number, idle_s: ?number, latency_ms: ?number, reason: ?string}} Endpoint
 * @typedef {object} Status
 * @property {boolean} ok
 * @property {string} version
 * @property {Record<string, Report>} pipelines
 * @property {Record<string, Report>} indexes
 * @property {Record<string, {pipelines: string[], endpoints: Endpoint[]}>} chains
 * @property {Record<string, string[]>} event_tables
 * @typedef {Node | string | null | undefined | false} Child
 */

const REFRESH_MS = 1000;
const NEWEST_ROWS = 4;
const REJECTS = "_counterfoil_rejects";
/** @type {Record<string, string>} */
const TONES = { tailing: "good", starting: "busy", backfilling: "busy", stopped: "faint" };

/** @type {(tag: string, className: string, ...children: Child[]) => HTMLElement} */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @type {(value: ?number) => string} */
const number = (value) => (value === null ? "none" : value.toLocaleString("en-US"));
/** @type {(value: number, noun: string) => string} */
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} seconds */
function duration(seconds) {
  if (seconds < 90) return `${seconds} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

/** @param {string} route */
async function fetchJson(route) {
  // A page that was opened with a password in its URL may not pass that on.
  const response = await fetch(new URL(route, location.origin + location.pathname), { signal: AbortSignal.timeout(8000) });
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response.json();
}

/**
 * The chain, from the past to the tip. Distances from the tip are logarithmic, so that one block and a million both show.
 * @param {Report} report
 */
function track(report) {
  const tip = Math.max(report.tip_height ?? 0, report.scanned_height ?? 0);
  const heights = [report.last_delivered_height, report.scanned_height, report.finalized_height];
  const reach = Math.log1p(Math.max(16, ...heights.map((height) => tip - (height ?? tip)))) * 1.25;
  /** @type {(height: ?number) => number} */
  const percent = (height) => (height === null ? 0 : 100 - (100 * Math.log1p(Math.max(0, tip - height))) / reach);
  const scanned = percent(report.scanned_height);
  const delivered = Math.min(percent(report.last_delivered_height), scanned);
  const element = make("div", "track");
  for (const [name, width] of Object.entries({ stored: delivered, proven: scanned - delivered, unread: 100 - scanned })) {
    element.appendChild(make("i", name)).style.width = `${width}%`;
  }
  /** @type {[string, string, ?number][]} */
  const marks = [["●", "on", report.last_delivered_height], ["▼", "above", report.scanned_height], ["◆", "below", report.finalized_height], ["▲", "below", report.tip_height]];
  for (const [symbol, side, height] of marks) {
    if (height !== null) element.appendChild(make("span", `mark ${side}`, symbol)).style.left = `${percent(height)}%`;
  }
  element.setAttribute("aria-hidden", "true");
  return element;
}

/** @param {Report} report */
function verdict(report) {
  const quietBlocks = (report.scanned_height ?? 0) - (report.last_delivered_height ?? 0);
  if (report.reason) return make("p", report.ok ? "warn" : "bad", report.reason);
  if (report.state === "backfilling") {
    const left = report.time_left_s === null ? "" : `, about ${duration(report.time_left_s)} left`;
    return make("p", "", `Catching up: ${count(report.blocks_behind ?? 0, "block")} to go${left}.`);
  }
  if (report.state !== "tailing") return make("p", "", "Waiting for the first page.");
  if (report.last_delivered_height === null) return make("p", "", "Caught up. No event has matched yet.");
  return make("p", "", quietBlocks > 2 ? `Caught up, and quiet: the last ${count(quietBlocks, "block")} held no match.` : "Caught up.");
}

/** @param {Report} report */
function summary(report) {
  const figures = [
    ["● delivered", report.last_delivered_height], ["▼ scanned", report.scanned_height], ["◆ finalized", report.finalized_height],
    ["▲ tip", report.tip_height], ["events", report.events], ["events/s", report.events_per_s], ["rejects", report.rejects],
  ];
  const forks = report.forks.slice(-3).reverse().map((fork) =>
    `block ${number(fork.height)} (${count(fork.events, "event")} undone, ${duration(report.uptime_s - fork.at_uptime_s)} ago)`);
  const behind = Object.entries(report.tables).filter(([, table]) => table.scanned_height !== report.scanned_height);
  return [
    verdict(report),
    track(report),
    make("dl", "", ...figures.map(([name, value]) => make("div", "", make("dt", "", `${name}`), make("dd", "", number(/** @type {?number} */ (value)))))),
    behind.length > 0 && make("p", "faint", `Following the tip meanwhile: ${behind.map(([name]) => name).join(", ")}.`),
    forks.length > 0 && make("p", "faint", `Recent forks: ${forks.join("; ")}.`),
    ...Object.entries(report.hooks).map(([queue, hook]) =>
      make("p", hook.reason ? "warn" : "faint", `Webhooks of ${queue}: ${number(hook.delivered)} delivered, ${number(hook.backlog)} waiting.`)),
    report.archive && make("p", report.archive.reason ? "warn" : "faint", report.archive.reason ?? `Archived through block ${number(report.archive.archived_height)}.`),
  ];
}

/** @param {Record<string, unknown>[]} rows */
function table(rows) {
  /** @param {unknown} value */
  const cell = (value) => {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    const isId = /^(0x|S[PMTN])\w{30,}$/.test(text);
    const element = make("td", "", isId ? `${text.slice(0, 8)}…${text.slice(-4)}` : text.length > 60 ? `${text.slice(0, 59)}…` : text);
    element.title = text.slice(0, 1000);
    return element;
  };
  if (rows.length === 0) return make("p", "faint", "No rows yet.");
  const heading = make("tr", "", ...Object.keys(rows[0]).map((name) => make("th", "", name)));
  return make("table", "", heading, ...rows.map((row) => make("tr", "", ...Object.values(row).map(cell))));
}

/** The parts of the page that last from one refresh to the next, so that they stay open and scrolled. @type {Map<string, HTMLElement>} */
const parts = new Map();

/** @type {(key: string, parent: Element, create: () => HTMLElement) => HTMLElement} */
function part(key, parent, create) {
  const element = parts.get(key) ?? parent.appendChild(create());
  parts.set(key, element);
  return element;
}

/** @type {(element: HTMLElement, children: Child[]) => void} */
function fill(element, children) {
  const fresh = make("div", "", ...children);
  // Replacing what has not changed would lose the reader's selection.
  if (fresh.innerHTML !== element.innerHTML) element.replaceChildren(...Array.from(fresh.childNodes));
}

/** @type {(card: HTMLElement, pipeline: string, name: string, report: Report, isOpen: boolean) => void} */
function showNewest(card, pipeline, name, report, isOpen) {
  const title = name === REJECTS ? "Newest rejects" : `Newest rows of ${name}`;
  const details = part(`rows ${pipeline} ${name}`, card, () => Object.assign(make("details", "", make("summary", "", title), make("div", "rows")), { open: isOpen }));
  const version = JSON.stringify([report.events, report.rejects, report.forks]);
  if (!details.hasAttribute("open") || details.dataset.version === version) return;
  details.dataset.version = version;
  fetchJson(`pipelines/${pipeline}/tables/${name}?order=-&limit=${NEWEST_ROWS}`)
    .then((page) => details.lastElementChild?.replaceChildren(table(page.rows)))
    .catch(() => delete details.dataset.version);
}

/** @param {Endpoint} endpoint */
function endpointLine(endpoint) {
  const usage = endpoint.idle_s === null ? "not used yet" : endpoint.idle_s > 30 ? `last used ${duration(endpoint.idle_s)} ago` : `answers in ${endpoint.latency_ms} ms`;
  const counts = `${count(endpoint.requests, "request")}, ${number(endpoint.failures)} failed`;
  return make("p", endpoint.reason ? "warn" : "faint", `${endpoint.reason ?? `${endpoint.name} ${usage}`} · ${counts}`);
}

/** @type {(status: Status, root: Element) => void} */
function show(status, root) {
  const placed = Object.values(status.chains).flatMap((chain) => chain.pipelines);
  const others = { pipelines: Object.keys(status.pipelines).filter((name) => !placed.includes(name)), endpoints: [] };
  for (const name of new Set([...Object.keys(status.chains), ...Object.keys(status.indexes), ...(others.pipelines.length > 0 ? [""] : [])])) {
    const chain = name === "" ? others : (status.chains[name] ?? { pipelines: [], endpoints: [] });
    const section = part(`chain ${name}`, root, () => make("section", "", name && make("h2", "", name)));
    fill(part(`endpoints ${name}`, section, () => make("div", "")), chain.endpoints.map(endpointLine));
    /** @type {[string, string, Report | undefined][]} */
    const cards = [["index", name, status.indexes[name]]];
    for (const pipeline of chain.pipelines) cards.push(["pipeline", pipeline, status.pipelines[pipeline]]);
    for (const [kind, title, report] of cards) {
      if (!report) continue;
      const card = part(`${kind} ${title}`, section, () => make("article", kind));
      const state = make("span", `state ${report.ok ? (TONES[report.state] ?? "warn") : "bad"}`, report.state.replace("_", " "));
      const heading = make("div", "heading", make("h3", "", title), make("span", "faint", kind), state);
      fill(part(`summary ${kind} ${title}`, card, () => make("div", "")), [heading, ...summary(report)]);
      const tables = kind === "pipeline" ? status.event_tables[title] : undefined;
      tables?.forEach((events, place) => showNewest(card, title, events, report, place === 0));
      if (tables && report.rejects > 0) showNewest(card, title, REJECTS, report, false);
    }
  }
}

async function refresh() {
  const [root, line, version] = ["chains", "verdict", "version"].map((id) => /** @type {HTMLElement} */ (document.getElementById(id)));
  try {
    /** @type {Status} */
    const status = await fetchJson("status");
    show(status, root);
    version.textContent = `Version ${status.version}`;
    [line.className, line.textContent] = status.ok ? ["good", "All is well"] : ["bad", "Something needs a look"];
    document.body.className = "";
  } catch {
    [line.className, line.textContent, document.body.className] = ["bad", "Counterfoil does not answer. This is what it last said.", "stale"];
  }
  setTimeout(refresh, REFRESH_MS);
}

await refresh();
export {};
