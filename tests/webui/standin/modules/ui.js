// The globals that SD.Next gives to an extension's scripts.
(() => {
  const ready = [];
  const updated = [];
  let started = false;
  let timer;
  window.api = '/sdapi/v1';
  window.gradioApp = () => document;
  window.onUiReady = (callback) => ready.push(callback);
  window.onAfterUiUpdate = (callback) => updated.push(callback);
  window.authFetch = async (url, options = {}) => {
    const { user, token } = await (await fetch('/token')).json();
    return fetch(url, { ...options, headers: { ...options.headers, Authorization: `Basic ${btoa(`${user}:${token}`)}` } });
  };
  new MutationObserver(() => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (!document.getElementById('txt2img_prompt')) return;
      (started ? updated : ready).forEach((callback) => callback());
      started = true;
    }, 100);
  }).observe(document, { childList: true, subtree: true });
})();
