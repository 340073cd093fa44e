// Whatever the service reports enters the page through `element`, as text and never as markup.
const PAGE_SIZE = 50;
const MEANINGS = {
  receiving: "Waiting for the rest of the study.",
  queued: "Waiting for a worker.",
  running: "A worker has it.",
  sending: "The result is ready, and is sent until every destination has stored it.",
  done: "Finished.",
  withheld: "The mask is not to be trusted, so it was not sent.",
  failed: "There is no result.",
  skipped: "No series of this study suits a rule.",
  cancelled: "It was cancelled.",
  replaced: "More of the study arrived, and a later job took its place.",
};
const HEALTH = {
  ok: "Taking work",
  disk_full: "Refusing work: the disk is full",
  queue_full: "Refusing work: the queue is full",
  no_worker: "Starting a new worker",
};
const $ = (selector) => document.querySelector(selector);
const shown = { selected: null, offset: 0, jobs: "", details: "", previewUrl: null, round: 0 };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

async function call(path, options = {}) {
  const reply = await fetch(path, { ...options, headers: { Authorization: `Bearer ${sessionStorage.token}` } });
  if (reply.status === 401) signOut();
  if (!reply.ok) throw new Error(reply.status === 401 ? "That is not the token." : (await reply.json()).message);
  return reply;
}

function notify(message) {
  Object.assign($("#notice"), { textContent: message, hidden: !message });
}

// An operator's action: its failure is shown, and the page is brought up to date.
const action = (perform) => async (event) => {
  event?.preventDefault();
  notify("");
  try {
    await perform(event);
  } catch (error) {
    notify(error.message);
  }
  await refresh();
};

function signOut() {
  sessionStorage.clear();
  Object.assign(shown, { selected: null, jobs: "", details: "", round: shown.round + 1 });
  for (const part of ["#jobs", "#details", "#health"]) $(part).replaceChildren();
  showSignedIn(false);
}

function showSignedIn(isSignedIn) {
  $("main").hidden = $("#sign-out").hidden = !isSignedIn;
  $("#sign-in").hidden = isSignedIn;
}

async function enter() {
  const models = await (await call("v1/models")).json();
  $("#model").replaceChildren(...models.map(({ name }) => element("option", { value: name }, name)));
  showSignedIn(true);
}

async function refresh() {
  if (!sessionStorage.token) return;
  const round = ++shown.round;
  const states = $("#filter").value.split(" ").filter(Boolean).map((state) => ["state", state]);
  const query = new URLSearchParams([...states, ["limit", PAGE_SIZE + 1], ["offset", shown.offset]]);
  try {
    const { status } = await (await fetch("health")).json();
    const { jobs, counts } = await (await call(`v1/jobs?${query}`)).json();
    if (round !== shown.round) return;
    showHealth(HEALTH[status], status === "ok" ? "ok" : "failed");
    showJobs(jobs, counts);
    showDetails(jobs.find((job) => job.id === shown.selected));
  } catch {
    if (round === shown.round) showHealth("The service does not answer", "failed");
  }
}

const showHealth = (text, look) => Object.assign($("#health"), { textContent: text, className: `state ${look}` });
const volumesOf = (job) => Object.entries(job.volumes_ml).map(([label, ml]) => `${label}: ${ml.toFixed(1)} ml`);
const nameOf = (job) => job.about || "A DICOM study";

function stateOf(job) {
  const isStuck = job.state === "sending" && Object.keys(job.delivery_errors).length > 0;
  return element("span", { className: `state ${isStuck ? "stuck" : job.state}` }, isStuck ? "retrying" : job.state);
}

function summaryOf(job) {
  if (job.state === "replaced") return "";
  if (job.reasons.length) return job.reasons[0].message;
  const volumes = volumesOf(job);
  const warnings = job.warnings.length ? ` (${job.warnings.length} warning${job.warnings.length > 1 ? "s" : ""})` : "";
  return (volumes.length > 2 ? `${volumes.length} labels` : volumes.join(", ")) + warnings;
}

function showJobs(jobs, counts) {
  const present = Object.entries(counts).filter(([, count]) => count);
  $("#counts").textContent = present.map(([state, count]) => `${count} ${state}`).join(", ");
  $("#no-jobs").hidden = jobs.length > 0;
  $("#newer").hidden = shown.offset === 0;
  $("#older").hidden = jobs.length <= PAGE_SIZE;
  if (shown.jobs === (shown.jobs = JSON.stringify([jobs, shown.selected]))) return;
  const focused = document.activeElement.id;
  $("#jobs").replaceChildren(...jobs.slice(0, PAGE_SIZE).map(rowOf));
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

function rowOf(job) {
  const select = action(() => (shown.selected = job.id));
  const arrived = new Date(job.created).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
  const cells = [arrived, nameOf(job), job.model, stateOf(job), summaryOf(job)].map((cell) => element("td", {}, cell));
  const onkeydown = (event) => void (event.key === "Enter" && select());
  const ariaCurrent = String(job.id === shown.selected);
  return element("tr", { id: `job-${job.id}`, tabIndex: 0, ariaCurrent, onclick: select, onkeydown }, ...cells);
}

function listOf(title, lines) {
  const items = lines.map((line) => element("li", {}, line));
  return lines.length > 0 && element("div", {}, element("h3", {}, title), element("ul", {}, ...items));
}

function showDetails(job) {
  if (shown.details === (shown.details = JSON.stringify(job ?? null))) return;
  URL.revokeObjectURL(shown.previewUrl);
  if (!job) return $("#details").replaceChildren(element("p", { className: "hint" }, "Choose a job to see its result."));
  const path = `v1/jobs/${job.id}`;
  const button = (text, perform) => element("button", { onclick: action(perform) }, text);
  const post = (verb) => () => call(`${path}/${verb}`, { method: "POST" });
  const deliveries = [
    ...Object.entries(job.delivered).map(([place, kinds]) => `${place} has ${kinds.join(", ")}`),
    ...Object.entries(job.delivery_errors).map(([place, error]) => `${place}: ${error}`),
  ];
  const parts = [
    element("h2", {}, nameOf(job)),
    element("p", {}, stateOf(job), ` ${MEANINGS[job.state]}`),
    element(
      "div",
      { className: "buttons" },
      job.can_retry && button(job.state === "done" ? "Send again" : "Retry", post("retry")),
      job.can_cancel && button("Cancel", post("cancel")),
    ),
    listOf("Reasons", job.reasons.map(({ message }) => message)),
    job.outputs.includes("preview") && previewOf(path),
    listOf(job.reasons.length ? "Volumes, which are no finding" : "Volumes", volumesOf(job)),
    listOf("Warnings", job.warnings.map(({ message }) => message)),
    listOf("Delivery", deliveries),
    element("div", { className: "buttons" }, ...job.outputs.map((kind) => button(`↓ ${kind}`, () => save(path, kind)))),
    element("p", { className: "hint" }, `Job ${job.id}`, job.replaces && `, which replaces job ${job.replaces}`),
  ];
  $("#details").replaceChildren(...parts.filter(Boolean));
}

// An <img> cannot send the token, so the picture is fetched for it.
function previewOf(path) {
  const image = element("img", { alt: "Slices through the mask", title: "Click to enlarge" });
  image.onclick = () => (document.fullscreenElement ? document.exitFullscreen() : image.requestFullscreen());
  call(`${path}/outputs/preview`)
    .then((reply) => reply.blob())
    .then((blob) => image.isConnected && (image.src = shown.previewUrl = URL.createObjectURL(blob)))
    .catch((error) => notify(error.message));
  return image;
}

async function save(path, kind) {
  const reply = await call(`${path}/outputs/${kind}`);
  const href = URL.createObjectURL(await reply.blob());
  element("a", { href, download: reply.headers.get("Content-Disposition").split('"')[1] }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function upload(files) {
  if (files.length > 1) throw new Error("Drop one file. For a DICOM series, zip its folder first.");
  if (!files.length) return;
  $("#progress").textContent = "Uploading…";
  try {
    const query = new URLSearchParams({ model: $("#model").value });
    const job = await (await call(`v1/jobs?${query}`, { method: "POST", body: files[0] })).json();
    Object.assign(shown, { selected: job.id, offset: 0 });
    $("#filter").value = "";
  } catch (error) {
    throw error instanceof TypeError ? new Error("The upload failed. A folder must be zipped first.") : error;
  } finally {
    $("#progress").textContent = $("#file").value = "";
  }
}

$("#sign-in").onsubmit = action(() => {
  sessionStorage.token = $("#token").value.trim();
  $("#token").value = "";
  return enter();
});
$("#sign-out").onclick = signOut;
$("#filter").onchange = action(() => (shown.offset = 0));
$("#newer").onclick = action(() => (shown.offset = Math.max(shown.offset - PAGE_SIZE, 0)));
$("#older").onclick = action(() => (shown.offset += PAGE_SIZE));
$("#file").onchange = action(({ target }) => upload(target.files));
// The whole page takes a drop: a near miss would otherwise make the browser leave it to open the file.
document.ondragover = (event) => (event.preventDefault(), $("#drop").classList.add("over"));
document.ondragleave = () => $("#drop").classList.remove("over");
document.ondrop = action(({ dataTransfer }) => {
  $("#drop").classList.remove("over");
  return sessionStorage.token && upload(dataTransfer.files);
});

showSignedIn(false);
if (sessionStorage.token) action(enter)();
(async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, 1000);
})();
