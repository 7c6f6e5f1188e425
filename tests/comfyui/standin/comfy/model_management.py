import weakref

interrupted = False
_loaded = weakref.WeakKeyDictionary()
"""For each module, the patcher that was last loaded on it."""


class InterruptProcessingException(BaseException):
    pass


def interrupt_current_processing():
    global interrupted
    interrupted = True


def raise_if_interrupted():
    global interrupted
    if interrupted:
        interrupted = False
        raise InterruptProcessingException


def load_models_gpu(patchers, minimum_memory_required=None):
    """The patcher that was on the module is detached first, even if it is the same one, and even while it samples."""
    for patcher in patchers:
        earlier = _loaded.get(patcher.model, lambda: None)()
        if earlier is not None:
            earlier.detach(unpatch_all=False)
        patcher.load()
        _loaded[patcher.model] = weakref.ref(patcher)


def unload_all_models():
    for patcher in filter(None, [reference() for reference in _loaded.values()]):
        patcher.detach()
