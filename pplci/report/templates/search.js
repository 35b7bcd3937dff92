for (const search of document.querySelectorAll(".search")) {
  const [box, count] = search.children;
  const rows = [...search.nextElementSibling.querySelectorAll("tr")].filter((row) => row.querySelector("td"));
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  const filter = () => {
    const words = box.value.toLowerCase().split(/\s+/);
    rows.forEach((row, k) => (row.hidden = !words.every((word) => texts[k].includes(word))));
    count.value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
  };
  box.addEventListener("input", filter);
  filter();
  search.hidden = false;
}
