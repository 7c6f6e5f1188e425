"""A stand-in for ComfyUI 0.33: its `/prompt`, its cache of nodes, and the rules of its patchers that bear on adapters.

It has ComfyUI's names and behaviour, and none of its code. The same scenarios run on the real one.
"""

import argparse
import gc
import importlib.util
import json
import queue
import sys
import threading
import traceback
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import folder_paths
import nodes
import torch
from comfy import model_management

jobs = queue.Queue()
history = {}
cache = {}
"""Nodes' results, by all that a node depends on."""


def load_custom_nodes():
    for folder in sorted((folder_paths.base / "custom_nodes").iterdir()):
        spec = importlib.util.spec_from_file_location(str(folder), folder / "__init__.py")
        module = sys.modules[str(folder)] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        nodes.NODE_CLASS_MAPPINGS.update(module.NODE_CLASS_MAPPINGS)


def signature(node_id, prompt, known):
    """A node runs again if this changes. `IS_CHANGED` is not told the values of linked inputs."""
    node = prompt[node_id]
    kind = nodes.NODE_CLASS_MAPPINGS[node["class_type"]]
    links = {name: (known[value[0]], value[1]) for name, value in node["inputs"].items() if isinstance(value, list)}
    try:
        changed = hasattr(kind, "IS_CHANGED") and kind.IS_CHANGED(**node["inputs"] | dict.fromkeys(links))
    except Exception:
        changed = uuid.uuid4()
    own_id = node_id if "hidden" in kind.INPUT_TYPES() else None
    return uuid.uuid5(uuid.NAMESPACE_OID, repr((node["class_type"], node["inputs"] | links, changed, own_id)))


def call(node_id, node, results):
    kind = nodes.NODE_CLASS_MAPPINGS[node["class_type"]]
    inputs = {name: results[v[0]][v[1]] if isinstance(v, list) else v for name, v in node["inputs"].items()}
    inputs |= dict.fromkeys(kind.INPUT_TYPES().get("hidden", ()), node_id)
    returned = getattr(kind(), kind.FUNCTION)(**inputs)
    return returned if isinstance(returned, dict) else {"result": returned}


@torch.inference_mode()
def execute(prompt):
    """The tests list each node after those that it depends on."""
    model_management.interrupted = False
    signatures, results, outputs, messages = {}, {}, {}, []
    for node_id in prompt:
        signatures[node_id] = signature(node_id, prompt, signatures)
    for node_id, node in prompt.items():
        key, details = signatures[node_id], {"node_type": node["class_type"]}
        try:
            cache[key] = cache.get(key) or call(node_id, node, results)
        except model_management.InterruptProcessingException:
            messages.append(("execution_interrupted", details))
            break
        except Exception as error:
            details |= {"exception_message": str(error), "traceback": traceback.format_exception(error)}
            messages.append(("execution_error", details))
            break
        results[node_id], outputs[node_id] = cache[key]["result"], cache[key].get("ui")
    return {"outputs": outputs, "status": {"messages": messages}}


def work():
    while True:
        job, prompt = jobs.get()
        if prompt is None:
            cache.clear()
            model_management.unload_all_models()
            gc.collect()
        else:
            history[job] = execute(prompt)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        job = self.path.removeprefix("/history/")
        self.answer({job: history[job]} if job in history else {})

    def do_POST(self):
        job, body = str(uuid.uuid4()), json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        jobs.put((job, None if self.path == "/free" else body["prompt"]))
        self.answer({"prompt_id": job})

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--listen")
    parser.add_argument("--port", type=int)
    parser.add_argument("--base-directory", type=Path)
    arguments = parser.parse_args()
    folder_paths.base, folder_paths.models_dir = arguments.base_directory, str(arguments.base_directory / "models")
    load_custom_nodes()
    gc.freeze()  # so that the scenarios' many collections are quick
    threading.Thread(target=work, daemon=True).start()
    ThreadingHTTPServer((arguments.listen, arguments.port), Handler).serve_forever()
