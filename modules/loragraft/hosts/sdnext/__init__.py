"""The SD.Next extension: the only code that imports the WebUI or gradio."""
