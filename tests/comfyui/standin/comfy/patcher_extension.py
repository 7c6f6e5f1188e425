from types import SimpleNamespace

CallbacksMP = SimpleNamespace(ON_PRE_RUN="on_pre_run", ON_CLEANUP="on_cleanup", ON_DETACH="on_detach_after")
WrappersMP = SimpleNamespace(PREPARE_SAMPLING="prepare_sampling", APPLY_MODEL="apply_model")


def wrapped(function, kind, options, owner=None):
    """`function` inside the wrappers of this kind. Each is given what is further in, whose `class_obj` is `owner`."""
    wrappers = [wrapper for listed in options.get("wrappers", {}).get(kind, {}).values() for wrapper in listed]

    def from_level(level):
        def executor(*args, **kwargs):
            if level == len(wrappers):
                return function(*args, **kwargs)
            return wrappers[level](from_level(level + 1), *args, **kwargs)

        executor.class_obj = owner
        return executor

    return from_level(0)
