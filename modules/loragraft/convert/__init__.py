"""What writes a LoRA file: export, resize, merge, extract and restore.

conversion       the steps that export, resize, merge and extract share; start here
changes          summing the sources' changes, a layer at a time
adapter_source   an adapter as such a source; extract has the other kind
factoring        from a change to factors of a rank, or of a share kept
lora_file        the file that is written
readers          the programs that it can be written for; lora_keys has the spelling that most of them read
naming           a layer's name in diffusers and in the original code; dotted_paths undoes kohya's underscores
file_model       a model of names and shapes, made from adapter files where none is loaded
checkpoint       a checkpoint's weights, read a few layers at a time
refinement       calibrating with the written file on, to write it again
"""
