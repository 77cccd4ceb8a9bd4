const form = document.querySelector("form");
const [pair, key, locked, source, translation, problem] =
  ["pair", "key", "locked", "source", "translation", "problem"].map((id) => document.getElementById(id));
let latest = 0; // an answer to an earlier request is dropped

async function ask(path, options) {
  const response = await fetch(path, options);
  const reply = await response.json();
  if (response.status === 403) locked.hidden = false;
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const mine = ++latest;
  const body = JSON.stringify({ q: source.value, api_key: key.value, ...JSON.parse(pair.value) });
  let text = "", message = "";
  try {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body };
    if (source.value) text = (await ask("translate", options)).translatedText;
  } catch (error) {
    message = error.message;
  }
  if (mine === latest) [translation.textContent, problem.textContent] = [text, message];
});

source.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});

ask("languages").then((languages) => {
  const names = new Map(languages.map(({ code, name }) => [code, name]));
  for (const { code, name, targets } of languages) {
    for (const target of targets) {
      pair.add(new Option(`${name} → ${names.get(target)}`, JSON.stringify({ source: code, target })));
    }
  }
}, (error) => { problem.textContent = error.message; });
