"""Nodes that let the tests look inside a ComfyUI, or its stand-in, and disturb a run. Each result goes to a file."""

import contextlib
import functools
import gc
import hashlib
import time
import weakref
from pathlib import Path
from unittest import mock

import comfy.model_management as management
import comfy.ops
import folder_paths
import torch
from server import PromptServer

ANY = ("*",)
TEXT = ("STRING", {"default": ""})
messages = []
watched = []
_send = PromptServer.instance.send_sync


def _record(event, data, *args, **kwargs):
    if event in ("loragraft", "progress"):
        messages.append((event, data))
    _send(event, data, *args, **kwargs)


PromptServer.instance.send_sync = _record


class Probe:
    """`look` gives a result, which is saved under the node's `name`. `after` orders it behind another node."""

    RETURN_TYPES, FUNCTION, CATEGORY, OUTPUT_NODE = ANY, "run", "tests", True
    inputs = ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": TEXT, **dict(cls.inputs)}, "optional": {"after": ANY}}

    def run(self, name, after=None, **inputs):
        torch.save(self.look(**inputs), Path(folder_paths.get_output_directory(), f"{name}.pt"))
        return (name,)


class Keep(Probe):
    """A latent, a conditioning or a text."""

    inputs = (("value", ANY),)

    def look(self, value):
        if isinstance(value, list):
            return torch.cat([value[0][0].flatten(), value[0][1]["pooled_output"].flatten()]).cpu()
        return value["samples"].cpu() if isinstance(value, dict) else value


class Messages(Probe):
    """What was sent to the browser since the last look."""

    def look(self):
        found, messages[:] = list(messages), []
        return found


def dense(module):
    """A linear's weight and bias, by ComfyUI's own decoding."""
    weight = module.weight
    if hasattr(weight, "tensor_type"):
        weight = module.get_weight(weight, torch.float32)
    elif hasattr(weight, "layout_cls"):
        weight = weight.dequantize()
    return tuple(tensor.as_subclass(torch.Tensor).float().cpu() for tensor in (weight, module.bias))


class Weights(Probe):
    inputs = (("model", ("MODEL",)), ("layers", TEXT))

    def look(self, model, layers):
        management.load_models_gpu([model])
        return {name: dense(model.model.diffusion_model.get_submodule(name)) for name in layers.split()}


class Outputs(Probe):
    """Each layer's input and output within a run. With `fused_gelu` it is reached as Wan reaches its MLP's last."""

    inputs = (("model", ("MODEL",)), ("layers", TEXT), ("fused_gelu", ("BOOLEAN", {})))

    def look(self, model, layers, fused_gelu):
        management.load_models_gpu([model])
        model.pre_run()
        try:
            return {name: self.call(model, name, fused_gelu) for name in layers.split()}
        finally:
            model.cleanup()

    def call(self, model, name, fused_gelu):
        layer = model.model.diffusion_model.get_submodule(name)
        x = torch.randn(1, 64, layer.weight.shape[1], generator=torch.Generator().manual_seed(0))
        x = x.to(model.load_device, model.model.get_dtype_inference())
        if fused_gelu:
            x, y = torch.nn.functional.gelu(x, approximate="tanh"), comfy.ops.linear_input_act(layer, x, "gelu_tanh")
        else:
            y = layer(x.clone())
        return x.float().cpu(), y.as_subclass(torch.Tensor).float().cpu()


class State(Probe):
    """A digest of the stored tensors, with this patcher loaded, and whatever of loragraft's is on a module."""

    inputs = (("model", ("MODEL",)),)

    def look(self, model):
        from loragraft.layers.subclasses import plain_tensors

        management.load_models_gpu([model])
        digest = hashlib.sha256()
        for parameter in model.model.parameters():
            for tensor in plain_tensors(parameter):
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        ours = {"forward", "comfy_force_forward", "memory_required"}
        traces = [name for name, module in model.model.named_modules() if ours & set(vars(module))]
        return digest.hexdigest(), traces


class Watch(Probe):
    """Remembers a model's module weakly, for `Alive`."""

    inputs = (("model", ("MODEL",)),)

    def look(self, model):
        watched[:] = [weakref.ref(model.model.diffusion_model)]


class Alive(Probe):
    def look(self):
        gc.collect()
        return watched[0]() is not None


class Budget(Probe):
    """The memory that ComfyUI is asked to leave free for sampling with this model."""

    inputs = (("model", ("MODEL",)),)

    def look(self, model):
        import comfy.sampler_helpers

        with mock.patch.object(management, "load_models_gpu") as load:
            comfy.sampler_helpers.prepare_sampling(model, (1, 16, 8, 8), {}, model.model_options)
        return load.call_args.kwargs["minimum_memory_required"]


class Disturb:
    """Does something around each of the model's forwards. What it measures or reads joins the `Messages`."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        actions = [
            "nothing",
            "fail",
            "cancel",
            "free a clone",
            "reload",
            "unload half",
            "measure",
            "read a layer",
            "bypass a layer",
        ]
        return {"required": {"model": ("MODEL",), "action": (actions,), "name": TEXT}, "optional": {"after": ANY}}

    def run(self, model, action, name, after=None):
        model = model.clone()
        patcher = weakref.ref(model)

        def forward(apply_model, call):
            running = patcher().model.current_patcher
            late = call["timestep"].max() < 0.9
            if action == "fail" and late:
                raise RuntimeError("the test's own failure")
            if action == "cancel" and late:
                management.interrupt_current_processing()
            if action == "free a clone":
                running.clone()
                gc.collect(1)
            if action == "reload":  # as a ControlNet does, after it has encoded its image
                management.load_models_gpu([running])
            if action == "unload half" and not late:
                running.partially_unload(running.offload_device, running.loaded_size() // 2)
            layer = running.model.diffusion_model.get_submodule("single_blocks.1.linear2")
            bypass = mock.patch.object(layer, "_call_impl", functools.partial(type(layer).forward, layer))
            started = _now()
            with bypass if action == "bypass a layer" else contextlib.nullcontext():
                output = apply_model(call["input"], call["timestep"], **call["c"])
            if action == "read a layer":
                x = torch.linspace(-1, 1, 1280).mul(99).sin()[None]
                x = x.to(running.load_device, running.model.get_dtype_inference())
                messages.append(("output", layer(x)[0].tolist()))
            if action == "measure":
                memory = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
                messages.append(("step", {"seconds": _now() - started, "memory": memory}))
            return output

        model.set_model_unet_function_wrapper(forward)
        return (model,)


class CancelSoon:
    """Passes a model on, having asked ComfyUI to cancel at the next report of progress."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "name": TEXT}}

    def run(self, model, name):
        def cancel(event, data, *args, **kwargs):
            if event == "progress":
                management.interrupt_current_processing()
                PromptServer.instance.send_sync = _record
            _record(event, data, *args, **kwargs)

        PromptServer.instance.send_sync = cancel
        return (model,)


def _now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (*Probe.__subclasses__(), Disturb, CancelSoon)}
