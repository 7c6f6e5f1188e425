from comfy import model_management
from server import PromptServer


class ProgressBar:
    def __init__(self, total):
        self.total = total

    def update_absolute(self, value):
        model_management.raise_if_interrupted()
        PromptServer.instance.send_sync("progress", {"value": value, "max": self.total})
