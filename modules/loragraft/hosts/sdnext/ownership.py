"""Who applies a request: loragraft, or the WebUI's own LoRA support. Generating and inspecting both ask here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loragraft.errors import AdapterError
from loragraft.host import is_text_encoder
from loragraft.hosts.sdnext import builtin
from loragraft.hosts.sdnext.outcome import Verdict
from loragraft.hosts.sdnext.request import Request
from loragraft.hosts.sdnext.session import Session
from loragraft.prompts.tags import KEYS

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model

LORAGRAFT_OFF = "loragraft is off"


@dataclass(frozen=True)
class HandBack:
    """Why a request goes to the WebUI. It is `unusual` if the user expects loragraft to host it."""

    reason: str
    unusual: bool = False

    @property
    def verdict(self) -> Verdict:
        return Verdict("handed back", f"{'handed back' if self.unusual else 'left to SD.Next'}: {self.reason}")


def claim(
    session: Session, tags: Sequence[Sequence[str]], steps: int, text_encoders: bool, enabled: bool
) -> Request | HandBack:
    """The request to host, or why not. Each tag is its fields. Raises AdapterError for one of ours that is wrong."""
    if not session.quantized:
        return HandBack("the model is not quantized")
    if not enabled:
        return HandBack(LORAGRAFT_OFF)
    option = builtin.option_of_its_own(tags, KEYS)
    if option is not None:
        return HandBack(f"only SD.Next has the option {option}=", unusual=True)
    model = session.require_model()
    if session.denoiser_quantized:
        request = Request(tags, steps, model, text_encoders)
    else:
        found = _request_on_quantized_layers(tags, steps, model, text_encoders)
        if found is None:
            return HandBack("the adapters change no quantized layer")
        request = found
    reason = builtin.reason_to_hand_back(request.files)
    return request if reason is None else HandBack(reason, unusual=True)


def _request_on_quantized_layers(
    tags: Sequence[Sequence[str]], steps: int, model: Model, text_encoders: bool
) -> Request | None:
    """Beside a float denoiser, where the WebUI's merging is as exact as hosting, and costs no time at each step."""
    from loragraft import adapters

    try:
        request = Request(tags, steps, model, text_encoders)
    except AdapterError:  # the WebUI's to judge, like the rest of such a model's requests
        return None
    quantized = {(layer.component, part.name) for layer in model.layers if layer.quantized for part in layer.parts}
    for path, use in request.uses().items():
        strengths = {name: use.text_encoder if is_text_encoder(name) else use.strength for name, _ in quantized}
        if not any(strengths.values()):
            continue
        try:
            sites = [site for site, _ in adapters.resolve(path, model.components, use.component).outline()]
        except AdapterError:
            continue
        if any((site.component, site.name) in quantized and strengths[site.component] for site in sites):
            return request
    return None
