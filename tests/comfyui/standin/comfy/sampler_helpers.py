from comfy import model_management
from comfy.patcher_extension import WrappersMP, wrapped


def prepare_sampling(patcher, shape, conditions, model_options):
    def load(patcher, shape, conditions, model_options):
        model_management.load_models_gpu([patcher], minimum_memory_required=patcher.model.memory_required(shape))

    load = wrapped(load, WrappersMP.PREPARE_SAMPLING, model_options["transformer_options"])
    load(patcher, shape, conditions, model_options=model_options)
