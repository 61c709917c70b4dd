// Uses one of our HTML pages in headless Chromium, and prints what it showed after each step.
//
//     node use_page.cjs CHROMIUM FILE STEPS
//
// STEPS is a JSON list. Each step is the name of a method of Playwright's Page and its arguments, such as
// ["click", "#flame button"], or ["press", KEY]. NODE_PATH must lead to the packages of package.json.

const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const [executablePath, file, steps] = process.argv.slice(2);

/** Runs in the page. */
function look() {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((it) => it.textContent);
  const rows = (selector) => all(selector).map((row) => [...row.cells].map((cell) => cell.textContent));
  const width = document.getElementById("flame").clientWidth;
  return {
    header: document.querySelector("header").textContent,
    hotLines: texts("#hot-lines li"),
    boxes: all("#flame button").map((it) => [it.title.split("\n")[0], it.offsetTop / 20, it.offsetWidth / width]),
    selected: [all("#flame .selected")[0]?.title.split("\n")[0], ...texts("#table-body .selected button, #details h2")],
    table: rows("#table-body tr"),
    source: rows("#details .source tr"),
    callers: rows("#details .callers tr"),
    callees: rows("#details .callees tr"),
    matched: document.getElementById("matched").textContent,
    background: getComputedStyle(document.body).backgroundColor,
    overflows: document.documentElement.scrollWidth > innerWidth,
    scripts: all("script, img").length,
  };
}

/** Runs in the page. Returns the milliseconds from a click until the next frame has been drawn. */
async function timeZoom() {
  const boxes = [...document.querySelectorAll("#flame button")];
  const box = boxes.find((it) => it.offsetWidth < innerWidth / 3) ?? boxes.at(-1);
  const start = performance.now();
  box.click();
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - start;
}

async function main() {
  const browser = await chromium.launch({ executablePath, args: ["--disable-background-networking"] });
  try {
    const page = await browser.newPage({ viewport: { width: 1280, height: 800 }, offline: true });
    const problems = [];
    page.on("pageerror", (error) => problems.push(error.message));
    page.on("dialog", (dialog) => problems.push(`dialog: ${dialog.message()}`));
    page.on("request", (request) => request.isNavigationRequest() || problems.push(`request: ${request.url()}`));
    await page.goto(pathToFileURL(file).href);
    await page.waitForSelector("#flame button");
    const seen = [{ milliseconds: await page.evaluate(() => performance.now()), ...(await page.evaluate(look)) }];
    for (const [method, ...rest] of JSON.parse(steps)) {
      const milliseconds = method === "timeZoom" ? await page.evaluate(timeZoom) : undefined;
      if (method !== "timeZoom") await (method === "press" ? page.keyboard : page)[method](...rest);
      seen.push({ milliseconds, ...(await page.evaluate(look)) });
    }
    console.log(JSON.stringify({ seen, problems }));
  } finally {
    await browser.close();
  }
}

main();
