"""Clones share one module and its backups. A clone's patches are merged when it is loaded, if their id is another."""

import copy
import uuid
from functools import partial

import torch
from comfy import ops
from comfy.patcher_extension import CallbacksMP
from comfy.weight_adapter import WeightAdapterBase
from torch import nn


def _copied(value):
    """Containers and tensors anew, and all else as it is."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _merged(patches, key, weight):
    for strength, patch, *_ in patches:
        if isinstance(patch, WeightAdapterBase):
            patch = type(patch)(patch.loaded_keys, _copied(patch.weights))
            shape = patch.calculate_shape(key) or weight.shape
            weight = patch.calculate_weight(weight, key, strength, 1.0, None, None, torch.float32, None)
            assert weight.shape == shape
        else:
            weight = nn.functional.pad(weight, (0, patch.shape[-1] - weight.shape[-1])) + strength * patch
    return weight


class ModelPatcher:
    load_device = offload_device = torch.device("cpu")

    def __init__(self, model, is_clip=False):
        self.model, self.is_clip, self.parent = model, is_clip, None
        self.backup, self.hook_backup, self.object_patches_backup = {}, {}, {}
        self.patches, self.object_patches, self.attachments, self.callbacks = {}, {}, {}, {}
        self.model_options = {"transformer_options": {}}
        self.patches_uuid = uuid.uuid4()
        model.merged_uuid = model.current_patcher = None

    def clone(self):
        clone = copy.copy(self)
        clone.parent = self
        clone.patches = {key: list(patches) for key, patches in self.patches.items()}
        for name in ("object_patches", "attachments", "callbacks", "model_options"):
            setattr(clone, name, _copied(getattr(self, name)))
        return clone

    def __del__(self):
        self.detach(unpatch_all=False)

    def model_dtype(self):
        return torch.float32

    def get_model_object(self, name):
        return self.object_patches.get(name) or self.object_patches_backup.get(name) or getattr(self.model, name)

    def add_object_patch(self, name, value):
        self.object_patches[name] = value

    def set_attachments(self, key, value):
        self.attachments[key] = value

    def get_attachment(self, key):
        return self.attachments.get(key)

    def set_model_unet_function_wrapper(self, wrapper):
        self.model_options["model_function_wrapper"] = wrapper

    def add_callback_with_key(self, event, key, callback):
        self.callbacks.setdefault(event, {}).setdefault(key, []).append(callback)

    def remove_callbacks_with_key(self, event, key):
        self.callbacks.get(event, {}).pop(key, None)

    def _fire(self, event, *args):
        for callbacks in self.callbacks.get(event, {}).values():
            for callback in callbacks:
                callback(self, *args)

    def pre_run(self):
        self.model.current_patcher = self
        self._fire(CallbacksMP.ON_PRE_RUN)

    def cleanup(self):
        self.model.current_patcher = None
        self._fire(CallbacksMP.ON_CLEANUP)

    def detach(self, unpatch_all=True):
        if unpatch_all:
            self._restore_weights()
        self._fire(CallbacksMP.ON_DETACH, unpatch_all)

    def add_patches(self, patches, strength=1.0):
        """A key that names no parameter is dropped without a word."""
        known = dict(self.model.named_parameters())
        for key in patches.keys() & known.keys():
            self.patches.setdefault(key, []).append((strength, patches[key], 1.0, None, None))
        self.patches_uuid = uuid.uuid4()
        return list(patches.keys() & known.keys())

    def _holder(self, key):
        path, _, name = key.rpartition(".")
        return self.model.get_submodule(path), name

    def load(self):
        while self.object_patches_backup:
            setattr(self.model, *self.object_patches_backup.popitem())
        for name, value in self.object_patches.items():
            self.object_patches_backup[name] = getattr(self.model, name)
            setattr(self.model, name, value)
        if self.model.merged_uuid != self.patches_uuid:
            self._restore_weights()
            for key, patches in self.patches.items():
                self._merge(key, partial(_merged, patches, key))
            self.model.merged_uuid = self.patches_uuid

    def _merge(self, key, merge):
        module, name = self._holder(key)
        stored = getattr(module, name)
        if isinstance(stored, ops.GGMLTensor):
            stored.patches = [merge]
        elif isinstance(module, ops.CastWeightBiasOp):  # dynamic VRAM patches no other module
            self.backup[key] = (stored, False)
            weight = merge(ops.decoded(stored))
            weight = type(stored).of(weight) if isinstance(stored, ops.QuantizedTensor) else weight.to(stored.dtype)
            setattr(module, name, nn.Parameter(weight, False))

    def _restore_weights(self):
        for key in list(self.backup):
            setattr(*self._holder(key), self.backup.pop(key)[0])
        for module in self.model.modules():
            vars(module).pop("weight_function", None)
            vars(module).pop("bias_function", None)
        for parameter in self.model.parameters():
            vars(parameter).pop("patches", None)
        self.model.merged_uuid = None

    def loaded_size(self):
        return len(self.backup)

    def partially_unload(self, device, amount):
        """Layers that leave the device get their weights back, and are patched on every call instead."""
        for key in list(self.backup)[:amount]:
            module, name = self._holder(key)
            setattr(module, name, self.backup.pop(key)[0])
            setattr(module, f"{name}_function", [partial(_merged, self.patches[key], key)])
