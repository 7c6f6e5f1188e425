cache = {}  # keyed on the text and the tags
