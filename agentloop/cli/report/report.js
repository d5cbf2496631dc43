"use strict";
// The page is complete without this script, which adds tooltips, zoom and search.

const getById = (id) => document.getElementById(id);
const steps = [...document.querySelectorAll("#transcript details")];
const [tooltip, search, problemsOnly, zoom] = ["tooltip", "search", "problems", "zoom"].map(getById);
for (const label of document.querySelectorAll("label")) label.hidden = false;

function findStepAtPointer(event) {
  const { step, steps: columns } = event.target.dataset ?? {};
  if (!columns) return getById(`s${step}`);
  const stepNumbers = columns.split(" ");
  const bounds = event.target.getBoundingClientRect();
  const index = Math.floor(((event.clientX - bounds.left) / bounds.width) * stepNumbers.length);
  return getById(`s${stepNumbers[index]}`);
}

document.addEventListener("pointermove", (event) => {
  const step = findStepAtPointer(event);
  tooltip.hidden = !step;
  if (!step) return;
  const parts = step.querySelector("summary").children;
  tooltip.textContent = [...parts].map((part) => part.textContent).filter(Boolean).join("\n");
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - 400))}px`;
  tooltip.style.top = `${event.clientY + 16}px`;
});

document.addEventListener("click", (event) => {
  const step = findStepAtPointer(event);
  if (!step) return;
  if (step.hidden) {
    search.value = "";
    problemsOnly.checked = false;
    filterSteps();
  }
  step.open = tooltip.hidden = true;
  location.hash = step.id;
  step.scrollIntoView();
});

let stepTexts;
function filterSteps() {
  stepTexts ??= steps.map((step) => step.textContent.toLowerCase());
  const query = search.value.trim().toLowerCase();
  steps.forEach((step, index) => {
    const isExcluded = problemsOnly.checked && !step.matches(".warning, .error");
    step.hidden = isExcluded || !stepTexts[index].includes(query);
  });
  for (const page of document.querySelectorAll(".page")) {
    page.classList.toggle("sparse", page.querySelectorAll("details:not([hidden])").length < 25);
  }
  const visibleCount = steps.filter((step) => !step.hidden).length;
  const formatNumber = (number) => number.toLocaleString("en");
  document.querySelector("output").value =
    `${formatNumber(visibleCount)} of ${formatNumber(steps.length)} steps`;
}
search.addEventListener("input", filterSteps);
problemsOnly.addEventListener("change", filterSteps);

zoom.addEventListener("input", () => {
  const lanes = document.querySelector(".lanes");
  const viewport = lanes.parentElement;
  const centerFraction = (viewport.scrollLeft + viewport.clientWidth / 2) / lanes.clientWidth;
  lanes.style.width = `${100 * 2 ** zoom.value}%`;
  viewport.scrollLeft = centerFraction * lanes.clientWidth - viewport.clientWidth / 2;
});
