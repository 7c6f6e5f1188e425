"""The WebUI's page in headless Chromium, as a user works it, in either theme. The stand-in's is like Standard's."""

import re

from playwright.sync_api import expect

from tests.webui.harness import LOGIN, wait_for

PATIENCE = 90_000  # ms
LOADING = 600_000  # SD.Next's page has thousands of controls, which take minutes on a busy machine
SMALL = "Steps: 4, Size: 64x64, Seed: 1, CFG scale: 1"
UNCOVERED = """(element) => {
  element.scrollIntoView({ block: 'center' });
  const box = element.getBoundingClientRect();
  const points = [box.left + 8, box.right - 8].flatMap((x) => [[x, box.top + 4], [x, box.bottom - 4]]);
  const whole = element.scrollWidth <= element.clientWidth + 1 && element.scrollHeight <= element.clientHeight + 1;
  return whole && points.every(([x, y]) => element.contains(document.elementFromPoint(x, y)));
}"""


class Page:
    def __init__(self, browser, webui):
        expect.set_options(timeout=PATIENCE)
        self.webui, self.errors = webui, []
        self.modern = webui.real and webui.theme == "Modern"
        self.screen = "control" if self.modern else "txt2img"
        self.raw = raw = browser.new_page(viewport={"width": 1400, "height": 1000}, reduced_motion="reduce")
        self.find = raw.locator
        raw.set_default_timeout(PATIENCE)
        raw.route(re.compile(f"^(?!{re.escape(webui.url)}/)"), lambda route: route.abort())  # gradio's web fonts
        raw.request.post(f"{webui.url}/login", form=dict(zip(("username", "password"), LOGIN, strict=True)))
        raw.on("pageerror", lambda error: self.errors.append(error))
        raw.goto(webui.url)
        self.messages = self.find(f"#{self.screen}_prompt_messages")
        self.badge = self.messages.locator(".lg-badge")
        if webui.real:
            expect(self.find("#splash")).to_be_hidden(timeout=LOADING)
            self.paste(f"cat face\n{SMALL}")
        expect(self.messages).to_be_attached()

    def open_tab(self):
        self._open('button[tabitemid*="#tab_loragraft_tabitem"]', "loragraft")

    def open_prompt(self):
        self._open("#control_nav", "Text")

    def generate(self, prompt=None):
        """Returns the image's parameters."""
        self.open_prompt()
        if prompt is not None:
            self.find(f"#{self.screen}_prompt textarea").fill(prompt)
        self.webui.probe("take_parameters")
        self.find(f"#{self.screen}_generate").click()
        parameters = self.until(lambda: self.webui.probe("take_parameters"))
        expect(self.find(f"#{self.screen}_generate")).to_have_text(re.compile(r"^\s*(Generate)+$"))  # Modern has two
        return parameters

    def paste(self, parameters):
        self.open_prompt()
        prompt = self.find(f"#{self.screen}_prompt textarea")
        prompt.fill(parameters)
        self.find(f"#{self.screen}_paste").click()
        expect(prompt).not_to_have_value(parameters)

    def unfold(self, name):
        if not self.find(f"#loragraft_{name} > .label-wrap.open").count():
            self.find(f"#loragraft_{name} > .label-wrap").click()

    def fill(self, name, value):
        self.find(f"#loragraft_{name} :is(input, textarea)").first.fill(str(value))

    def pick(self, name, choice):
        self.find(f"#loragraft_{name}").get_by_text(choice, exact=True).click()

    def choose(self, name, choice):
        """gradio fills the list as it opens, so one that opened before a refresh had answered is opened again."""
        field, option = self.find(f"#loragraft_{name} input"), self.find(f"#loragraft_{name} li", has_text=choice).first

        def is_listed():
            field.blur()
            field.click()
            return option.count()

        self.until(is_listed)
        option.click()

    def press(self, button, panel, answer):
        self.find(f"#loragraft_{button}").click()
        self.shows(f'[data-job="{panel}"]', answer)

    def shows(self, within, text):
        """The text is on the screen, whole, with nothing over it and without hovering."""
        scope = self.find(within) if isinstance(within, str) else within
        found = scope.locator("p, button, .lg-verdict, .label-wrap > span", has_text=text).last
        expect(found).to_be_visible()
        self.until(lambda: found.evaluate(UNCOVERED))

    def until(self, condition):
        """Playwright answers the page's requests only while it is called."""
        return wait_for(lambda: self.raw.wait_for_timeout(50) or condition())

    def _open(self, modern, standard):
        (self.find(modern) if self.modern else self.find("#tabs > .tab-nav > button", has_text=standard)).first.click()
