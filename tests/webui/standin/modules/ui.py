"""The page: a prompt, the settings and the extensions' tabs, with SD.Next's element ids and script hooks."""

import html
import time
from pathlib import Path

import gradio as gr

from modules import call_queue, infotext, paths, processing, script_callbacks, shared


def generate(prompt, overrides):
    options = dict(infotext.mapping)
    pairs = [pair.split(": ", 1) for pair in overrides or []]
    settings = {options[name]: shared.opts.cast_value(options[name], value) for name, value in pairs}
    p = processing.StableDiffusionProcessingTxt2Img(prompt, steps=4, width=64, height=64, override_settings=settings)
    with call_queue.queue_lock:
        text = processing.process_images(p).infotexts[0]
    return text, html.escape(text), f"Time: {time.time()}"


def paste(text):
    fields = infotext.parse(text)
    script_callbacks.fire("infotext_pasted", text, fields)
    pairs = [
        f"{name}: {fields[name]}"
        for name, option in infotext.mapping
        if name in fields and str(fields[name]) != str(getattr(shared.opts, option))
    ]
    return fields["Prompt"], gr.update(value=pairs, choices=pairs)


def text_tab():
    with gr.Blocks(analytics_enabled=False) as blocks:
        prompt = gr.Textbox(lines=3, show_label=False, elem_id="txt2img_prompt")
        overrides = gr.Dropdown([], multiselect=True, label="Override settings", elem_id="txt2img_override_settings")
        raw = gr.HTML(visible=False)  # the parameters, unescaped
        outputs = [raw, gr.HTML(elem_id="html_info_formatted_txt2img"), gr.HTML(elem_id="html_log_txt2img")]
        gr.Button("Generate", elem_id="txt2img_generate").click(generate, [prompt, overrides], outputs)
        gr.Button("Restore", elem_id="txt2img_paste").click(paste, [prompt], [prompt, overrides])
    return blocks, "Text", "txt2img"


def settings_tab():
    listed = {key: info for key, info in shared.opts.data_labels.items() if info.section}
    with gr.Blocks(analytics_enabled=False) as blocks:
        fields = [
            info.component(
                label=info.label, value=getattr(shared.opts, key), elem_id=f"setting_{key}", **info.component_args
            )
            for key, info in listed.items()
        ]
        apply = gr.Button("Apply settings", elem_id="settings_submit")
        apply.click(lambda *values: shared.opts.data.update(zip(listed, values, strict=True)), fields)
    return blocks, "System", "system"


def add_assets():
    folders = [folder.resolve() for folder in paths.extensions_dir.iterdir()]
    head = f"<script>{Path(__file__).with_name('ui.js').read_text()}</script>"
    head += "<style>.toast-wrap { display: none !important; }</style>"  # as in the default theme, Modern
    head += "<style>#txt2img_prompt { display: contents; }</style>"  # as in Standard
    for folder in folders:
        head += "".join(f'<script defer src="file={js}"></script>' for js in sorted(folder.glob("javascript/*.js")))
        head += "".join(f'<link rel="stylesheet" href="file={css}">' for css in folder.glob("style.css"))
    render = gr.routes.templates.TemplateResponse

    def with_assets(*args, **kwargs):
        response = render(*args, **kwargs)
        response.body = response.body.replace(b"</head>", f"{head}</head>".encode())
        response.init_headers()
        return response

    gr.routes.templates.TemplateResponse = with_assets


def create_ui():
    add_assets()
    tabs = [text_tab(), settings_tab(), *(tab for tabs in script_callbacks.fire("ui_tabs") for tab in tabs or [])]
    with gr.Blocks(analytics_enabled=False) as demo, gr.Tabs(elem_id="tabs"):
        for blocks, label, name in tabs:
            with gr.TabItem(label, id=name, elem_id=f"tab_{name}"):
                blocks.render()
    return demo
