// Keeps the loragraft tab and the badges by the prompts up to date.
window.loragraft = (() => {
  const POLL_MS = 1000;
  const PROMPTS = '#txt2img_prompt, #img2img_prompt, #control_prompt, #video_prompt';
  // The WebUI writes the time taken here at the end of every generation.
  const GENERATION_LOGS = '[id^="html_log_"], #control-result';

  const shown = new Map();
  let generationLogs;
  let reportSerial;
  let polling = false;

  const views = () => window.loragraftViews;
  const find = (selector) => window.gradioApp().querySelector(selector);
  const findAll = (selector) => [...window.gradioApp().querySelectorAll(selector)];

  async function get(route) {
    const response = await window.authFetch(`${window.api}/loragraft/${route}`);
    if (!response) throw new Error('The WebUI does not answer.');
    const answer = await response.json();
    if (!response.ok) throw new Error(answer.detail || response.statusText);
    return answer;
  }

  // Redraws only on a change, so that open details and chosen options stay as they are.
  function show(id, children) {
    const content = views().el('div', {}, children);
    if (shown.get(id) === content.outerHTML) return;
    shown.set(id, content.outerHTML);
    find(`#${id}`)?.replaceChildren(content);
  }

  function openTab() {
    const modern = find('button[tabitemid*="#tab_loragraft_tabitem"]');
    (modern ?? findAll('#tabs > .tab-nav > button').find((tab) => tab.textContent.trim() === 'loragraft'))?.click();
  }

  function showBadges(report) {
    findAll('.lg-badge').forEach((badge) => badge.remove());
    if (views().isEmpty(report)) return;
    for (const prompt of findAll(PROMPTS)) prompt.appendChild(views().badge(report)).addEventListener('click', openTab);
  }

  async function refresh() {
    try {
      const status = await get('status');
      for (const panel of ['model', 'calibration', 'job']) show(`lg-${panel}`, views()[panel](status));
      if (status.report === reportSerial) return;
      const report = await get('report');
      reportSerial = status.report;
      show('lg-report', views().report(report));
      showBadges(report);
    } catch (error) {
      show('lg-model', [views().hint(`No status: ${error.message}`)]);
    }
  }

  async function inspect(name) {
    if (!name?.length) return;
    show('lg-inspection', [views().hint('Reading the header…')]);
    try {
      show('lg-inspection', views().report(await get(`inspect?name=${encodeURIComponent(name)}`)));
    } catch (error) {
      show('lg-inspection', views().report({ state: 'failed', headline: error.message, warnings: [], remarks: [], adapters: [] }));
    }
  }

  async function poll() {
    if (polling || document.hidden || !find('#lg-model')?.offsetParent) return;
    polling = true;
    await refresh();
    polling = false;
  }

  function refreshAfterGeneration() {
    const logs = findAll(GENERATION_LOGS).map((log) => log.textContent).join();
    if (logs !== generationLogs) refresh();
    generationLogs = logs;
  }

  window.onUiReady(() => {
    refreshAfterGeneration();
    window.onAfterUiUpdate(refreshAfterGeneration);
    setInterval(poll, POLL_MS);
  });

  return { inspect };
})();
