import json
from types import SimpleNamespace


class PromptServer:
    instance = SimpleNamespace(client_id="tests", send_sync=lambda event, data, sid=None: json.dumps(data))
