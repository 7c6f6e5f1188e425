"""From real files' keys alone, a reader gets the keys and shapes that it would get from the full-size model."""

import pytest

from loragraft.adapters import resolve
from loragraft.adapters.file_contents import FileContents
from loragraft.convert.file_model import components_from
from loragraft.convert.naming import NeedsModel
from loragraft.convert.readers import reader_for
from loragraft.layers.discovery import discover
from loragraft.settings import READERS
from tests.adapters.helpers import attach, hollow_file
from tests.adapters.test_listings import LISTINGS, load, made_up_shapes, pipeline

pytestmark = pytest.mark.skipif(not LISTINGS.is_dir(), reason="needs the listings of real files")


def one_spelling(stem):
    """ComfyUI reads a path with dots, and the same with underscores."""
    return stem.replace("diffusion_model.", "lora_unet_").replace(".", "_") if "diffusion_model." in stem else stem


def written(path, components, name):
    adapter, reader = resolve(path, components), reader_for(name, components)
    assert not adapter.skipped
    sites = {
        span.site for _, target in adapter.targets() for span in target.spans if span.site.op in ("linear", "conv")
    }
    return {
        one_spelling(reader.stem(component, layer.name)): (layer.shape[0], *layer.shape[2:])  # a control LoRA is wider
        for component in components.values()
        for layer in reader.layers(component, [site for site in sites if site.component == component.name])
    }


@pytest.mark.parametrize("name", [path.name for path in sorted(LISTINGS.glob("*.gz")) if "moss" not in path.name])
def test_the_model_adds_nothing(name, tmp_path):
    listing = load(name)
    shapes, model = listing["keys"], pipeline(listing["architecture"])
    if None in shapes.values():
        with attach(model, mode="auto") as graft:
            shapes = made_up_shapes(shapes, graft, tmp_path)
    path = hollow_file(tmp_path, shapes)
    if any(word in name for word in ("dora", "oft", "control")):  # the last replaces norms
        with pytest.raises(NeedsModel):
            components_from([FileContents(path)])
        return
    from_file, from_model = components_from([FileContents(path)]), discover(model).components
    # FLUX.3 has two original namings. The file's own is kept, and from the model the other is written.
    for reader in ("diffusers", "sdnext") if "flux3" in name else READERS:
        assert written(path, from_file, reader) == written(path, from_model, reader), reader
