// Keeps the loragraft tab and the messages under the prompts up to date. The server is the only place with state:
// this asks it, and draws the answers.
window.loragraft = (() => {
  const POLL_MS = 1000;
  const SCREENS = ['txt2img', 'img2img', 'control', 'video'];

  const drawn = new WeakMap();
  let reportKey;
  // The file being inspected, the status's key that its verdict was asked under, and the latest question's number.
  const inspection = { name: null, key: null, asked: 0 };

  const views = () => window.loragraftViews;
  const find = (selector) => window.gradioApp().querySelector(selector);
  const findAll = (selector) => [...window.gradioApp().querySelectorAll(selector)];

  async function call(route, method = 'GET') {
    const response = await window.authFetch(`${window.api}/loragraft/${route}`, { method });
    if (!response) throw new Error('The WebUI does not answer.');
    const answer = await response.json();
    if (!response.ok) throw new Error(answer.detail || response.statusText);
    return answer;
  }

  // Redraws only on a change, so that open details and chosen options stay as they are.
  function draw(target, children) {
    const content = views().el('div', {}, children);
    if (!target || drawn.get(target) === content.outerHTML) return;
    drawn.set(target, content.outerHTML);
    target.replaceChildren(content);
  }

  function openTab() {
    const modern = find('button[tabitemid*="#tab_loragraft_tabitem"]');
    (modern ?? findAll('#tabs > .tab-nav > button').find((tab) => tab.textContent.trim() === 'loragraft'))?.click();
  }

  // Below the prompts, not in one: Modern gives each a box of fixed height, and moves them all as it starts.
  // While it shows other settings in their place, below the Generate button. Null if the screen is not open.
  function messageAnchor(screen) {
    const [prompt, generate] = [find(`#${screen}_prompt`), find(`#${screen}_generate_group`)];
    // In Standard the prompt itself has no box, so only its text area tells whether it is shown.
    if (prompt?.querySelector('textarea').offsetParent) return prompt.closest('.split.main-prompt, [id$="_toprow"]') ?? prompt;
    return generate?.offsetParent ? generate.closest('.panel') : null;
  }

  function messageBox(screen, anchor) {
    const id = `${screen}_prompt_messages`;
    const box = find(`#${id}`) ?? views().el('div', { id, class: 'lg-messages', role: 'status' });
    if (anchor.nextElementSibling !== box) anchor.after(box);
    return box;
  }

  async function refreshPrompts() {
    const screen = SCREENS.find(messageAnchor);
    if (!screen) return;
    const box = messageBox(screen, messageAnchor(screen));
    draw(box, views().messages(await call('summary'), openTab));
  }

  async function inspect(name) {
    if (!name?.length) return;
    inspection.name = name;
    const asked = ++inspection.asked;
    draw(find('#lg-inspection'), [views().hint('Reading the file, once any generation has ended…')]);
    const view = await call(`inspect?name=${encodeURIComponent(name)}`).then(views().report, views().error);
    if (asked === inspection.asked) draw(find('#lg-inspection'), view);
  }

  // The job's result, or its error, comes with the next status.
  const deleteStored = (fingerprint) => call(`calibration?fingerprint=${encodeURIComponent(fingerprint)}`, 'DELETE').catch(() => {});

  async function refreshTab() {
    const status = await call('status');
    draw(find('#lg-model'), views().model(status));
    draw(find('#lg-calibration'), views().calibration(status));
    draw(find('#lg-stored'), views().stored(status, deleteStored));
    for (const panel of findAll('[data-job]')) draw(panel, views().job(status.jobs[panel.dataset.job]));
    if (status.inspection !== null && status.inspection !== inspection.key) {
      inspection.key = status.inspection;
      inspect(inspection.name);
    }
    if (status.report !== reportKey) {
      draw(find('#lg-report'), views().report(await call('report')));
      reportKey = status.report;
    }
  }

  async function poll() {
    try {
      if (!document.hidden && find('#lg-model')?.offsetParent) await refreshTab();
      if (!document.hidden) await refreshPrompts();
    } catch (error) {
      draw(find('#lg-model'), [views().hint(`No status: ${error.message}`)]);
    }
    setTimeout(poll, POLL_MS);
  }

  // Where loragraft has stood down there is no tab, and Forge and A1111 have no such hook.
  window.onUiReady?.(() => { if (find('#loragraft_page')) poll(); });

  return { inspect };
})();
