"use strict";
const root = document.getElementById("explorer");
const data = JSON.parse(root.dataset.table);
const picker = document.getElementById("model");
const sliders = ["devices", "batch", "size", "link"].map((id) => document.getElementById(id));
const SPLITS = ["Data", "Data, sharded optimiser", "Tensor", "Pipeline"];

const count = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const percent = (share) => `${Math.round(100 * share)}%`;

function labels(model) {
  return [
    data.devices.map(String),
    model.batches.map((batch) => `${batch.toLocaleString("en")} ${model.unit}`),
    data.sizes.map((size) => `${size} times`),
    data.links,
  ];
}

function addRow(name, kind, texts, share) {
  const row = root.querySelector("tbody").insertRow();
  row.insertCell().textContent = name;
  Object.assign(row.insertCell().appendChild(document.createElement("span")), { className: `tag ${kind}`, textContent: kind });
  for (const text of texts) row.insertCell().textContent = text;
  const bar = row.insertCell().appendChild(document.createElement("div"));
  bar.className = `bar ${kind}`;
  bar.style.width = percent(share);
}

function show() {
  const model = data.models[picker.value];
  let place = 0;
  labels(model).forEach((texts, index) => {
    sliders[index].nextElementSibling.textContent = texts[sliders[index].value];
    place = place * texts.length + Number(sliders[index].value);
  });
  const rows = model.rows[place];
  const measured = sliders.every((slider, index) => Number(slider.value) === data.start[index]) ? model.measured : 0;
  const best = Math.max(measured, ...rows.map((row) => (row ? row[0] : 0)));
  document.getElementById("unit").textContent = `${model.unit}/s`;
  root.querySelector("tbody").replaceChildren();
  if (measured) addRow("Data", "measured", [count(measured), percent((rows[0][1] * measured) / rows[0][0]), "", ""], measured / best);
  rows.forEach((row, index) => {
    const texts = row ? [count(row[0]), percent(row[1]), percent(row[2]), `${count(row[3])} MB`] : ["too few layers", "", "", ""];
    addRow(SPLITS[index], "predicted", texts, row ? row[0] / best : 0);
  });
}

for (const name of Object.keys(data.models)) picker.add(new Option(name));
labels(data.models[picker.value]).forEach((texts, index) => Object.assign(sliders[index], { max: texts.length - 1, value: data.start[index] }));
root.addEventListener("input", show);
show();
