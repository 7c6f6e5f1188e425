class AxisOption:
    def __init__(self, label, tipe, apply, fmt=None, confirm=None, cost=0.0, choices=None):
        self.label, self.type, self.apply, self.choices = label, tipe, apply, choices


axis_options = []
