// The review page's controls. Names are the user's text, so they are only ever set as text.
const review = JSON.parse(document.getElementById("review").textContent);
const findings = review.findings; // in the order of their cards
const cards = [...document.querySelectorAll(".finding")];
const classes = new Set(review.classes);
const downloadButton = document.getElementById("download");
const ACTION_KEYS = new Map([["a", "accept"], ["r", "reject"], ["x", "exclude"]]);
let canStore = true;

// Each choice is stored by itself, so two tabs do not undo each other's work. Its key holds the
// suggestion, so a later review inherits it only where it suggests the same.
function storageKey({ id, kind, given, suggested }) {
  return JSON.stringify(["univ-ray review", 1, review.key, id, kind, given, suggested]);
}

function loadChoice(finding) {
  try {
    return JSON.parse(localStorage.getItem(storageKey(finding)));
  } catch {
    canStore = false;
    return null;
  }
}

let choices = findings.map(loadChoice); // null, or {action, label}

function choose(index, choice) {
  choices[index] = choice;
  try {
    if (choice) localStorage.setItem(storageKey(findings[index]), JSON.stringify(choice));
    else localStorage.removeItem(storageKey(findings[index]));
  } catch {
    canStore = false;
  }
  showChoice(index);
  showProgress();
}

// The cells of a finding's row that a choice decides, as `corrections=` reads them.
function toCorrection(finding, choice) {
  switch (choice?.action) {
    case "accept": return { ...finding, accept: "yes" };
    case "reject": return { ...finding, accept: "no" };
    case "relabel": return { ...finding, kind: "label", suggested: choice.label, accept: "yes" };
    case "exclude": return { ...finding, kind: "exclude", suggested: "", accept: "yes" };
    default: return { ...finding, accept: "" };
  }
}

function describeOutcome({ kind, suggested, accept }) {
  if (accept === "") return "";
  if (accept === "no") return "Stays as it is";
  return kind === "label" ? `Becomes ${suggested || "an image of no class"}` : "Is left out";
}

function showChoice(index) {
  const card = cards[index];
  const choice = choices[index];
  if (choice) card.dataset.action = choice.action;
  else delete card.dataset.action;
  for (const button of card.querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.dataset.action === choice?.action);
  }
  card.querySelector("input").value = choice?.label ?? "";
  card.querySelector(".outcome").textContent = describeOutcome(toCorrection(findings[index], choice));
}

function showProgress() {
  const decided = choices.filter(Boolean);
  const count = decided.filter((choice) => choice.action !== "reject").length;
  const warning = canStore ? "" : " This browser cannot keep them: download before you leave.";
  document.getElementById("progress").textContent =
    `${decided.length} of ${cards.length} decided, ${count} to apply.${warning}`;
  downloadButton.disabled = count === 0;
}

function showAll() {
  cards.forEach((_, index) => showChoice(index));
  showProgress();
}

function moveTo(index) {
  const card = cards[Math.max(0, Math.min(index, cards.length - 1))];
  card.focus({ preventScroll: true });
  card.scrollIntoView({ block: "nearest" });
}

// Find the class that the user means: by its name in any case, or by a part that only it has.
function findClass(text) {
  if (classes.has(text)) return text;
  const typed = text.trim().toLowerCase();
  const containing = review.classes.filter((name) => name.toLowerCase().includes(typed));
  const equal = containing.filter((name) => name.toLowerCase() === typed);
  const matches = equal.length ? equal : containing;
  return matches.length === 1 ? matches[0] : null;
}

// Take the label in a card's field, and say whether it was one.
function relabel(index) {
  const input = cards[index].querySelector("input");
  if (!input.value.trim()) return false;
  const isList = review.multiLabel && !classes.has(input.value);
  const parts = isList ? input.value.split(";").filter((part) => part.trim()) : [input.value];
  const names = parts.map(findClass);
  if (!names.length || names.includes(null)) {
    input.setCustomValidity(`Choose a class from the list${isList ? ", or several with ; between" : ""}.`);
    input.reportValidity();
    return false;
  }
  choose(index, { action: "relabel", label: names.join(";") });
  return true;
}

// As `to_csv` does, this keeps a spreadsheet from running text as a formula.
function toCell(value) {
  const text = String(value).replace(/^(?='*[=+\-@\t\r])/, "'");
  return `"${text.replaceAll('"', '""')}"`;
}

function download() {
  const corrections = findings.map((finding, index) => toCorrection(finding, choices[index]));
  const rows = [review.columns, ...corrections.map((row) => review.columns.map((name) => row[name]))];
  const text = rows.map((row) => `${row.map(toCell).join(",")}\n`).join("");
  const link = document.createElement("a");
  // Excel needs the byte order mark to read UTF-8.
  link.href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  link.download = review.fileName;
  link.click();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const index = cards.indexOf(event.target.closest(".finding"));
  const key = event.key.toLowerCase();
  if (event.target.matches("input")) {
    if (key === "enter" && relabel(index)) moveTo(index + 1);
    if (key === "escape") {
      showChoice(index);
      moveTo(index);
    }
    return;
  }
  if (key === "d") downloadButton.click();
  else if (index < 0 && key === "j") moveTo(choices.indexOf(null));
  else if (index < 0) return;
  else if (key === "j" || key === "arrowright") moveTo(index + 1);
  else if (key === "k" || key === "arrowleft") moveTo(index - 1);
  else if (key === "l") cards[index].querySelector("input").select();
  else if (key === "u") choose(index, null);
  else if (ACTION_KEYS.has(key) && !event.repeat) { // A held key would accept images unseen.
    choose(index, { action: ACTION_KEYS.get(key) });
    moveTo(index + 1);
  } else return;
  event.preventDefault();
}

cards.forEach((card, index) => {
  for (const button of card.querySelectorAll("button")) {
    const action = button.dataset.action;
    button.onclick = () => choose(index, choices[index]?.action === action ? null : { action });
  }
  const input = card.querySelector("input");
  input.oninput = () => input.setCustomValidity("");
  input.onchange = () => relabel(index);
});
for (const name of classes) document.getElementById("classes").append(new Option(name, name));
document.addEventListener("keydown", onKey);
downloadButton.onclick = download;
window.addEventListener("storage", () => {
  choices = findings.map(loadChoice);
  showAll();
});
showAll();
