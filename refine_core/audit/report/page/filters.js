const form = document.getElementById("filters");
const items = [...document.querySelectorAll("#items > details")];
const texts = items.map((item) => item.textContent.toLowerCase());

function filter() {
  const { kind = "", flag = "", group = "", least = "", text } = Object.fromEntries(new FormData(form));
  let shown = 0;
  items.forEach((item, place) => {
    const own = item.dataset;
    item.hidden = !(
      (!kind || own.kind === kind) &&
      (!flag || own.flags.split("|").includes(flag)) &&
      (!group || own.group === group) &&
      (!least || Number(own.confidence) >= Number(least)) &&
      texts[place].includes(text.trim().toLowerCase())
    );
    shown += !item.hidden;
  });
  document.getElementById("shown").textContent = `${shown} of ${items.length} shown`;
}

if (form) {
  form.hidden = false;
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  filter();
}
