import json
import re

mapping = []  # (name in the parameters, option)
PAIR = re.compile(r'\s*([\w ]+):\s*("(?:\\.|[^"\\])+"|[^,]*)(?:,|$)')


def quote(value):
    return json.dumps(value, ensure_ascii=False) if set(str(value)) & set(",:\n") else value


def parse(text):
    prompt, _, pairs = text.rpartition("\n")
    fields = {key: json.loads(value) if value.startswith('"') else value for key, value in PAIR.findall(pairs)}
    return {"Prompt": prompt, **fields}
