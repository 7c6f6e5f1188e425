"""A second extension, for the tests alone: it looks inside the WebUI's process and does what other code does there."""

import gc
import hashlib
import importlib.util
import os
import sys
import weakref
from unittest import mock

import gradio as gr
import torch
from safetensors.torch import load_file

from modules import call_queue, devices, extra_networks, processing, script_callbacks, shared

LINGERING = [
    ("modules.processing_diffusers", "orig_pipeline"),
    ("modules.processing_diffusers", "last_p"),
    ("modules.processing_callbacks", "p"),
    ("modules.prompt_parser_diffusers", "embedder"),
    ("modules.sd_models", "unloaded"),
]
denoisers = []
strengths = []
latest = {}


def weights():
    digest = hashlib.sha256()
    for name, tensor in sorted(shared.sd_model.transformer.state_dict().items()):
        digest.update(name.encode() + tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()


def traces():
    """How many of the denoiser's modules have a hook or a forward of loragraft's."""

    def ours(module):
        calls = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        calls += [vars(module).get(name) for name in ("forward", "_old_forward", "forward_func")]
        return any("loragraft" in str(getattr(getattr(call, "func", call), "__module__", "")) for call in calls)

    return sum(map(ours, shared.sd_model.transformer.modules()))


def living_denoisers():
    gc.collect()
    return sum(denoiser() is not None for denoiser in denoisers)


def living_grafts():
    gc.collect()
    return sum(type(each).__name__ == "ShellGraft" for each in gc.get_objects())


def drop_the_webuis_references():
    """SD.Next keeps an unloaded pipeline, moved to `meta`, until its next generation."""
    for module, name in LINGERING:
        if module in sys.modules:
            setattr(sys.modules[module], name, None)


def interrupt_next_generation():
    def interrupt(*_):
        shared.state.interrupt()
        handle.remove()

    handle = shared.sd_model.transformer.register_forward_hook(interrupt)


def watch_strengths():
    """One call starts watching; the next returns the first adapter's strength at each step since."""
    if strengths:
        strengths[0].remove()
        seen, strengths[:] = strengths[1:], []
        return seen
    graft = extra_networks.extra_network_registry["lora"].session.graft
    note = lambda *_: strengths.append(graft.request[0].use.strength)  # noqa: E731
    strengths.append(shared.sd_model.transformer.register_forward_hook(note))


def swap_denoiser():
    """As choosing another UNet does: no callback fires."""
    sdnq = sys.modules.get("modules.sdnq") or sys.modules["sdnq"]
    old = shared.sd_model.transformer
    fresh = type(old).from_pretrained(f"{shared.cmd_opts.data_dir}/models/Diffusers/tiny-flux/transformer")
    shared.sd_model.transformer = sdnq.sdnq_post_load_quant(fresh.to(devices.device), weights_dtype="uint4")


def compile_denoiser():
    """The wrapper of torch.compile, with its `_orig_mod.` names, but without the minutes of tracing."""
    shared.sd_model.transformer = torch.compile(shared.sd_model.transformer, backend="eager")
    torch.compiler.set_stance("force_eager")


def run_offloaded_on_cpu():
    """SD.Next's sequential offload asks accelerate for `cpu:0`, which no tensor is ever on."""
    for part in shared.sd_model.components.values():
        for module in part.modules() if isinstance(part, torch.nn.Module) else ():
            if hasattr(module, "_hf_hook") and devices.device.type == "cpu":
                module._hf_hook.execution_device = torch.device("cpu")


def bypass_a_layer():
    """As an attention processor does that computes with a layer's weight, or a cached result, and never calls it."""
    block = shared.sd_model.transformer.transformer_blocks[0]
    block.ff.forward = torch.zeros_like


def run_out_of_room():
    """As when an allocation fails in the next generation's first step."""

    def evict(*_):
        extra_networks.extra_network_registry["lora"].session.graft._mounted.residency.evict(devices.device)
        handle.remove()

    handle = shared.sd_model.transformer.register_forward_hook(evict)


def foreign_hooks():
    return sum(len(module._forward_pre_hooks) for module in shared.sd_model.transformer.modules())


def reads():
    """One call starts counting the adapter files that are read and prepared; each returns the count."""
    prepare = sys.modules["loragraft.hosting.prepare"]
    if not isinstance(prepare.resolve, mock.Mock):
        prepare.resolve = mock.Mock(wraps=prepare.resolve)
    return prepare.resolve.call_count


def _nunchaku_helpers():
    """tests/nunchaku, which needs pytest only to skip."""
    sys.path.append(os.environ["PROBE_ROOT"])
    sys.modules.setdefault("pytest", mock.Mock())
    from tests.nunchaku import flavours, real_classes

    sizes = {"in_channels": 64, "joint_attention_dim": 128, "pooled_projection_dim": 128}
    return flavours.float_model("flux", **sizes), real_classes


def _load_in_bfloat16(denoiser):
    """The rest of the pipeline stays in float32."""

    def narrow(_, args, kwargs):
        inputs = ("hidden_states", "encoder_hidden_states", "pooled_projections")
        return args, kwargs | {name: kwargs[name].bfloat16() for name in inputs}

    denoiser.register_forward_pre_hook(narrow, with_kwargs=True)
    denoiser.register_forward_hook(lambda _, __, output: (output[0].float(),))
    shared.sd_model.transformer = denoiser


def load_nunchaku_v1():
    source, real_classes = _nunchaku_helpers()
    _load_in_bfloat16(real_classes.flux(source))


def load_nunchaku_v2():
    source, real_classes = _nunchaku_helpers()
    _load_in_bfloat16(real_classes.flux_v2(source))


def load_nunchakus_source_with_the_lora_merged():
    source, _ = _nunchaku_helpers()
    factors = load_file(f"{shared.cmd_opts.lora_dir}/for_nunchaku.safetensors")
    for name in {key.partition(".lora_")[0] for key in factors}:
        source.get_submodule(name).weight += factors[f"{name}.lora_B.weight"] @ factors[f"{name}.lora_A.weight"]
    _load_in_bfloat16(source.bfloat16())


def embeddings():
    database = shared.sd_model.embedding_db
    return [*database.word_embeddings, *database.skipped_embeddings]


def hold_queue():
    call_queue.queue_lock.acquire()


def free_queue():
    call_queue.queue_lock.release()


def has_tomesd():
    return importlib.util.find_spec("tomesd") is not None


def interrupted():
    return shared.state.interrupted


def take_parameters():
    """Those of the generation that has ended since the last call, if the queue is free again."""
    return None if call_queue.queue_lock.locked() else latest.pop("parameters", None)


def latest_latents():
    """A digest of the denoiser's last output, which stands for the picture that a browser asked for."""
    return hashlib.sha256(latest["output"].float().cpu().numpy().tobytes()).hexdigest()


def note_parameters(p):
    latest["parameters"] = processing.create_infotext(p)


def registered():
    return type(extra_networks.extra_network_registry["lora"]).__name__


def change_the_seam():
    if shared.opts.data.get("probe_changes_the_seam"):
        extra_networks.extra_network_registry["lora"].activate = lambda p, params_list, stage=None: None


def add_stack_mode():
    """July's SD.Next doesn't have the option yet."""
    if "lora_stack_mode" not in shared.opts.data_labels:
        info = shared.OptionInfo("sum", "Stack mode", gr.Textbox, {}, section=("probe", "probe"))
        shared.opts.add_option("lora_stack_mode", info)


def note_denoiser(pipe):
    if getattr(pipe, "transformer", None) is not None:
        denoisers.append(weakref.ref(pipe.transformer))
        pipe.transformer.register_forward_hook(lambda _, __, output: latest.update(output=output[0]))


def add_route(_demo, _app):
    shared.api.add_api_route("/probe/{name}", lambda name: globals()[name](), methods=["POST"])


script_callbacks.on_before_ui(change_the_seam)
script_callbacks.on_ui_settings(add_stack_mode)
script_callbacks.on_app_started(add_route)
script_callbacks.on_after_process(note_parameters)
script_callbacks.on_model_loaded(note_denoiser)
