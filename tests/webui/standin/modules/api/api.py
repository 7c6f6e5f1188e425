"""The routes of SD.Next that the scenarios use."""

import base64
import copy
import dataclasses
import io
import json

from fastapi import Depends, HTTPException
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from modules.lora import lora_common, lora_load
from scripts.xyz.xyz_grid_classes import axis_options

from modules import call_queue, processing, sd_models, shared


def encode(image):
    png = io.BytesIO()
    image.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


def grid_cells(p, label, values, *_):
    """Cells are shallow copies: they share the dictionaries of overrides and of parameters."""
    axis = next(axis for axis in axis_options if axis.label == label)
    p.xyz = True
    for value in values.split(","):
        cell = copy.copy(p)
        axis.apply(cell, axis.type(value), values)
        yield cell


def txt2img(request: dict):
    known = {field.name for field in dataclasses.fields(processing.StableDiffusionProcessingTxt2Img)}
    p = processing.StableDiffusionProcessingTxt2Img(**{key: request[key] for key in known & set(request)})
    with call_queue.queue_lock:
        cells = grid_cells(p, *request["script_args"]) if "script_name" in request else [p]
        results = [processing.process_images(cell) for cell in cells]
    return {
        "images": [encode(image) for result in results for image in result.images],
        "info": json.dumps({"infotexts": [text for result in results for text in result.infotexts]}),
    }


def set_options(request: dict):
    shared.opts.data.update(request)


class Api:
    def __init__(self, app):
        self.app = app
        self.add_api_route("/sdapi/v1/txt2img", txt2img, methods=["POST"])
        self.add_api_route("/sdapi/v1/options", set_options, methods=["POST"])
        self.add_api_route("/sdapi/v1/options", lambda: shared.opts.data, methods=["GET"])
        self.add_api_route("/sdapi/v1/interrupt", shared.state.interrupt, methods=["POST"])
        self.add_api_route("/sdapi/v1/reload-checkpoint", sd_models.reload_model_weights, methods=["POST"])
        self.add_api_route("/sdapi/v1/unload-checkpoint", lambda: sd_models.unload_model_weights(), methods=["POST"])
        self.add_api_route("/sdapi/v1/refresh-loras", lora_load.list_available_networks, methods=["POST"])
        self.add_api_route("/sdapi/v1/loaded-loras", lambda: [net.name for net in lora_common.loaded_networks])

    def authenticate(self, given: HTTPBasicCredentials = Depends(HTTPBasic())):  # noqa: B008
        if f"{given.username}:{given.password}" != shared.cmd_opts.auth and given.password not in self.app.tokens:
            raise HTTPException(401)

    def add_api_route(self, path, fn, **options):
        self.app.add_api_route(path, fn, dependencies=[Depends(self.authenticate)], **options)
