// Turns the API's answers into elements. Names and messages come from strangers' files,
// so they only ever become text nodes and attribute values.
window.loragraftViews = (() => {
  const MARKS = { none: '–', exact: '✓', compressed: '≈', 'handed back': '↩', partial: '◐', failed: '✕' };
  const JOB_MARKS = { done: '✓', unchanged: '–', stopped: '■', failed: '✕' };
  const SKIPPED_KEYS_SHOWN = 200;

  function el(tag, attributes, ...children) {
    const element = document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
    return element;
  }

  function button(attributes, text, onClick) {
    const element = el('button', { type: 'button', ...attributes }, text);
    element.addEventListener('click', onClick);
    return element;
  }

  const hint = (text) => el('p', { class: 'lg-hint' }, text);
  const note = (text) => el('p', { class: 'lg-note' }, `⚠ ${text}`);
  const earlier = (name) => name && hint(`This is of an earlier model (${name}), which has since been unloaded.`);
  // Rounded down, so that only what is exact reads as 100.
  const percent = (share) => Math.min(99, Math.floor(100 * share));
  const duration = (seconds) => (seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`);
  const size = (bytes) => (bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
  const verdictText = ({ state, headline }) => `${MARKS[state]} ${headline}`;
  const verdict = (item) => el('span', { class: 'lg-verdict', 'data-state': item.state }, verdictText(item));

  function groupBy(items, keyOf) {
    const groups = new Map();
    for (const item of items) {
      const key = keyOf(item);
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(item);
    }
    return groups;
  }

  function table(headings, rows) {
    return el('div', { class: 'lg-scroll' }, el('table', { class: 'lg-table' },
      el('tr', {}, headings.map((heading) => el('th', { scope: 'col' }, heading))),
      rows.map((row) => el('tr', {}, row.map((cell) => el('td', {}, cell))))));
  }

  function progress(label, share) {
    return el('p', { class: 'lg-progress' },
      el('progress', { max: 1, value: share, 'aria-label': label }), ` ${label}: ${Math.floor(100 * share)}%`);
  }

  function model(status) {
    const rows = status.layers.map(({ component, kind, count }) => [component, kind, count]);
    return [
      status.checkpoint && el('p', {}, status.checkpoint),
      status.message && hint(status.message),
      rows.length > 0 && table(['Component', 'Stored as', 'Layers'], rows),
    ];
  }

  function calibration({ calibration: state, jobs }) {
    if (!state) return [hint('It rests while loragraft is not hosting; the Model section says why.')];
    const heading = el('p', {}, el('b', {}, state.state), state.id && ` · id ${state.id}`);
    if (jobs.calibration?.state === 'running') return [heading]; // the job has the bar
    return [
      heading,
      state.state === 'capturing' && progress('Captured', state.progress),
      hint(state.message),
      state.stopped_forwards > 0 && note(`A stopped run has ${state.stopped_forwards} steps saved. Calibrate now resumes it if the images asked for are the same. Reset discards it.`),
    ];
  }

  function stored(status, onDelete) {
    const row = ({ fingerprint, name, bytes, finished }) => {
      const remarks = [fingerprint === status.calibration?.fingerprint && 'loaded', !finished && 'unfinished'].filter(Boolean);
      return [
        `${name ?? `Unnamed, ${fingerprint}`}${remarks.length > 0 ? ` (${remarks.join(', ')})` : ''}`,
        size(bytes),
        button({ class: 'lg-action', 'data-fingerprint': fingerprint }, 'Delete', () => onDelete(fingerprint)),
      ];
    };
    return [status.stored.length > 0 ? table(['Checkpoint', 'Size', ''], status.stored.map(row)) : hint('None is stored.')];
  }

  // style.css shows a job's Stop button for as long as this has drawn an `lg-busy`.
  function job(shown) {
    if (!shown) return [];
    if (shown.state === 'waiting') return [el('p', { class: 'lg-busy' }, `${shown.name}: waiting for the WebUI's queue…`)];
    if (shown.state === 'running') return [el('div', { class: 'lg-busy' }, progress(shown.name, shown.progress))];
    return [el('p', {}, `${JOB_MARKS[shown.state]} ${shown.message}`), ...shown.warnings.map(note), earlier(shown.earlier_model)];
  }

  function skippedKeys({ name, skipped }) {
    return [...groupBy(skipped, (item) => item.reason)].map(([reason, items]) => el('details', {},
      el('summary', {}, `${name}: ${items.length} skipped, ${reason}`),
      el('ul', {},
        items.slice(0, SKIPPED_KEYS_SHOWN).map(({ key }) => el('li', {}, key)),
        items.length > SKIPPED_KEYS_SHOWN && el('li', {}, `and ${items.length - SKIPPED_KEYS_SHOWN} more`))));
  }

  // "transformer_blocks.3.attn.to_q" sits in the map "transformer_blocks", column 3, row "attn.to_q".
  function place(layer) {
    const [, block, row] = layer.name.match(/^(.*(?:blocks?|layers?|resnets|refiner)\.\d+)\.(.+)$/) ?? [];
    const chain = block ? block.split(/\.\d/)[0] : 'other layers';
    const column = block ? block.match(/(?<=\.)\d+/g).join('.') : '';
    return { layer, map: [layer.component, chain].filter(Boolean).join(' · '), column, row: row ?? layer.name };
  }

  const keptText = (layer) => (layer.exact ? 'exact' : `${percent(layer.retained)}% kept`);
  const rankText = (layer) => (layer.packed ? `${layer.rank} ranks in 8 bits, in the memory of the rank that you set` : `rank ${layer.rank}`);

  function describe(layer) {
    const parts = [keptText(layer), `strength ${+layer.strength.toFixed(3)}`, layer.route, layer.rank && rankText(layer), size(layer.bytes)];
    return `${layer.name}: ${parts.filter(Boolean).join(', ')}`;
  }

  // Each gives a cell its text and its level of colour, from 0 to 1.
  const COLOURINGS = {
    kept: {
      legend: '✓ is exact; a number is the percentage kept.',
      cell: (layer) => (layer.exact ? ['✓', 1] : [percent(layer.retained), layer.retained ** 2]),
    },
    strength: {
      legend: 'The strength on each layer, after block weights.',
      cell: (layer, strongest) => [+layer.strength.toFixed(2), Math.abs(layer.strength) / (strongest || 1)],
    },
  };

  function grid(title, places, cellOf) {
    const natural = (a, b) => a.localeCompare(b, 'en', { numeric: true });
    const columns = [...groupBy(places, (at) => at.column).keys()].sort(natural);
    const rows = [...groupBy(places, (at) => at.row)].sort(([a], [b]) => natural(a, b));
    const cell = (at) => {
      if (!at) return el('td', {});
      const [text, level] = cellOf(at.layer);
      return el('td', { class: 'lg-cell', style: `--level: ${level}`, title: describe(at.layer) }, text);
    };
    return el('div', { class: 'lg-scroll' }, el('table', { class: 'lg-grid' },
      el('caption', {}, title),
      el('tr', {}, el('th', {}), columns.map((column) => el('th', { scope: 'col' }, column))),
      rows.map(([row, members]) => el('tr', {},
        el('th', { scope: 'row' }, row), columns.map((column) => cell(members.find((at) => at.column === column)))))));
  }

  function chooser(label, choices) {
    const select = el('select', { 'aria-label': label }, choices.map((choice, index) => el('option', { value: index }, choice)));
    return [select, el('label', {}, `${label} `, select)];
  }

  function layerMap(adapters) {
    const [adapter, adapterLabel] = chooser('Adapter', adapters.map(({ name }) => name));
    const [colouring, colouringLabel] = chooser('Colour by', Object.keys(COLOURINGS));
    const grids = el('div', { class: 'lg-grids' });
    const detail = el('p', { class: 'lg-hint lg-detail' });
    const draw = () => {
      const { layers } = adapters[adapter.value];
      const { legend, cell } = Object.values(COLOURINGS)[colouring.value];
      const strongest = Math.max(...layers.map((layer) => Math.abs(layer.strength)));
      const maps = [...groupBy(layers.map(place), (at) => at.map)];
      grids.replaceChildren(...maps.map(([title, places]) => grid(title, places, (layer) => cell(layer, strongest))));
      detail.textContent = `${legend} Columns are blocks. Point at a cell for details.`;
    };
    grids.addEventListener('mouseover', ({ target }) => { if (target.title) detail.textContent = target.title; });
    adapter.addEventListener('change', draw);
    colouring.addEventListener('change', draw);
    draw();
    return el('div', { class: 'lg-map' }, el('div', { class: 'lg-choosers' }, adapterLabel, colouringLabel), detail, grids);
  }

  function adapterRow(adapter) {
    const routes = [...groupBy(adapter.layers, (layer) => layer.route)].map(([route, layers]) => `${layers.length} ${route}`);
    return [adapter.name, verdict(adapter), routes.join(', ') || 'none', duration(adapter.seconds), size(adapter.bytes), adapter.skipped.length];
  }

  const triggerWords = ({ name, trigger_words: words }) => words.length > 0 && el('p', {}, `Trigger words of ${name}: `, el('b', {}, words.join(', ')));
  const saysNothing = (answer) => answer.state === 'none' && answer.warnings.length === 0;

  function passes(all) {
    return el('details', {},
      el('summary', {}, `All ${all.length} passes; the worst is detailed below`),
      table(['Pass', 'Tags', 'Result'], all.map((each) => [each.name, each.tags, verdict(each)])));
  }

  // For the last generation and for an inspected file, which has no passes.
  function report(answer) {
    if (saysNothing(answer)) return [hint('No adapter yet. Add <lora:name:0.8> to a prompt and generate.')];
    const mapped = answer.adapters.filter(({ layers }) => layers.length > 0);
    return [
      earlier(answer.earlier_model),
      el('p', {}, verdict(answer), answer.calibration && ` · calibration ${answer.calibration}`),
      answer.consequence && el('p', {}, answer.consequence),
      answer.warnings.map(note),
      answer.remarks.map(hint),
      answer.passes?.length > 1 && passes(answer.passes),
      answer.adapters.length > 0 && table(['Adapter', 'Result', 'Layers', 'Time', 'Memory', 'Skipped keys'], answer.adapters.map(adapterRow)),
      answer.adapters.map(triggerWords),
      answer.adapters.flatMap(skippedKeys),
      mapped.length > 0 && layerMap(mapped),
    ].flat();
  }

  const error = ({ message }) => [el('p', {}, verdict({ state: 'failed', headline: `failed: ${message}` }))];

  // Under a prompt: the badge, which leads to the tab, and every warning in full.
  function messages(summary, onClick) {
    const attributes = { class: 'lg-badge lg-verdict', 'data-state': summary.state, title: 'loragraft: click for details' };
    const stale = summary.earlier_model ? ' (earlier model)' : '';
    return [
      !saysNothing(summary) && button(attributes, verdictText(summary) + stale, onClick),
      summary.consequence && el('p', {}, summary.consequence),
      [...summary.warnings, ...summary.notices].map(note),
    ].flat();
  }

  return { el, hint, model, calibration, stored, job, report, error, messages };
})();
