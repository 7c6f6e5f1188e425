class AxisOption:
    def __init__(self, label, tipe, apply, fmt=None, confirm=None, cost=0.0, choices=None):
        self.label, self.type, self.apply, self.choices = label, tipe, apply, choices


def search_and_replace(p, value, values):
    p.prompt = p.prompt.replace(values.split(",")[0], value)


axis_options = [AxisOption("[Prompt] Search & replace", str, search_and_replace)]
