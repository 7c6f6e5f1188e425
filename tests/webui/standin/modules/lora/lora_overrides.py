def get_method(shorthash=""):
    return "native", "default"
