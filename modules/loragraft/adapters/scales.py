"""The places where a file states its scale: which one counts, and what is said of the others. Imports no torch."""

import math
import re
from collections.abc import Callable, Iterator, Sequence

from loragraft.adapters.architectures.table import Architecture
from loragraft.adapters.file_contents import FileContents
from loragraft.adapters.peft_config import CONFIG_FILE, PeftConfig
from loragraft.errors import AdapterError
from loragraft.files.header import refusal

MAX_VALUE = 1e9
_HEADER_ALPHAS = ("ss_network_alpha", "lora_alpha", "network_alpha", "alpha")
_HEADER_SCALES = ("lora_scale", "scale")
_RSLORA_ENTRIES = ("use_rslora", "ss_network_args")
_RSLORA = re.compile(r"""(use_rslora|rs_lora)\W{1,5}true""", re.IGNORECASE)
_TOLERANCE = 0.01  # an alpha is often stored in bfloat16

Warn = Callable[[str], None]


class Scales:
    """Gives GroupValues each module's alpha / rank, and warns where the file states another scale too.

    First comes the module's alpha tensor, then a PEFT config, then the header if the architecture's loader reads it.
    """

    def __init__(self, contents: FileContents, architecture: Architecture | None) -> None:
        self._contents = contents
        self._metadata = contents.header.metadata
        self._header_alpha: float | None = None
        self._used: set[tuple[float, float]] = set()
        self._compare_configs = True
        self._says_rslora = any(_RSLORA.search(f"{name} {self._metadata.get(name)}") for name in _RSLORA_ENTRIES)
        self._has_tensors = any("alpha" in group for group in contents.groups)
        if architecture and architecture.header_alpha and not self._has_tensors and not contents.configs.all():
            self._header_alpha = _number(self._metadata.get(architecture.header_alpha))

    def of(self, module: str, rank: float, tensor: float | None, configs: Sequence[PeftConfig], warn: Warn) -> float:
        """`tensor` is the value of the module's own alpha, if it has one."""
        alpha = tensor
        if alpha is None:
            alpha = _configured_alpha(module, configs)
        if alpha is None:
            alpha = self._header_alpha
        if alpha is None:
            if self._contents.configs.state_alpha:
                warn("its config states an alpha, but none for some of its layers, whose scale is 1")
            return 1.0
        self._used.add((alpha, rank))
        if self._compare_configs:
            self._compare(module, rank, tensor, configs, warn)
        if alpha == 0:
            warn("it has layers whose alpha is 0, which leaves them without effect")
        if abs(alpha) > MAX_VALUE:
            raise refusal(self._contents.path, f"'lora_alpha' holds {alpha:.3g}; the limit is {MAX_VALUE:.0e}")
        stabilised = bool(configs) and configs[0].flag("use_rslora")
        return alpha / (math.sqrt(rank) if stabilised else rank)

    def contradicted(self) -> Iterator[str]:
        """Once all are read. Convolutions and blocks may have alphas of their own, so one that agrees is enough."""
        readings = [alpha for alpha, _ in self._used]
        # LyCORIS saves an rsLoRA's alpha times the root of its rank.
        readings += [alpha / math.sqrt(rank) for alpha, rank in self._used if self._says_rslora]
        source = "its alpha tensors, which count, say" if self._has_tensors else "its config, which counts, says"
        for name, stated in self._stated(_HEADER_ALPHAS) if readings else ():
            if not any(_agree(stated, reading) for reading in readings):
                used = min(self._used)[0]
                yield f"its header's {name} is {stated:g}, but {source} {used:g}"

    def _compare(
        self, module: str, rank: float, tensor: float | None, configs: Sequence[PeftConfig], warn: Warn
    ) -> None:
        try:
            doubt = _contradiction(module, rank, tensor, configs)
        except AdapterError:  # the scale was found without the faulty part
            doubt = "a part of its config can't be read, so its scale can't be checked against that"
        if doubt:
            self._compare_configs = False
            warn(doubt)

    def not_applied(self) -> Iterator[str]:
        """The doubts that the header alone gives."""
        contents = self._contents
        for name, scale in self._stated(_HEADER_SCALES):
            if scale != 1 and not self._has_tensors:
                yield f"its header's {name} is {scale:g}, which is not applied; use that as the strength if it is meant"
        ranks = {rank for group in contents.groups if "alpha" not in group for rank in group.ranks}
        if not ranks or contents.configs.state_alpha:
            return
        stated = [(f"its header's {name}", alpha) for name, alpha in self._stated(_HEADER_ALPHAS)]
        unread = contents.configs.unread()
        if _number(unread.get("r")) in ranks and _number(unread.get("lora_alpha")) is not None:
            stated.append((f"the lora_alpha of the {CONFIG_FILE} beside it", float(unread["lora_alpha"])))
        for source, alpha in stated:
            if alpha not in ranks and alpha != self._header_alpha:
                yield (
                    f"{source} is {alpha:g} and its rank is {min(ranks)}; that alpha is not applied: "
                    f"if it is meant, multiply the strength by {alpha / min(ranks):g}"
                )
        if self._says_rslora:
            yield "its header says that it is an rsLoRA, and it has no alphas; its scale is taken as 1"

    def _stated(self, names: Sequence[str]) -> list[tuple[str, float]]:
        numbers = ((name, _number(self._metadata.get(name))) for name in names)
        return [(name, number) for name, number in numbers if number is not None]


def _configured_alpha(module: str, configs: Sequence[PeftConfig]) -> float | None:
    alphas = (config.alpha(module) for config in configs if not config.is_eora)
    return next((alpha for alpha in alphas if alpha is not None), None)


def _contradiction(module: str, rank: float, tensor: float | None, configs: Sequence[PeftConfig]) -> str | None:
    used = _configured_alpha(module, configs) if tensor is None else tensor
    for config in (each for each in configs if not each.is_eora):
        alpha = config.alpha(module)
        if alpha is not None and used is not None and not _agree(alpha, used):
            counted = "its header's config, which counts, says" if tensor is None else "its tensor, which counts, says"
            return f"{config.source} gives {module!r} the alpha {alpha:g}, but {counted} {used:g}"
        stated_rank = config.rank(module) if tensor is None and alpha is not None else None
        if stated_rank not in (None, rank):
            return f"{config.source} gives {module!r} the rank {stated_rank:g}, but it has {rank:g}, which counts"
    return None


def _agree(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_TOLERANCE)


def _number(value: object) -> float | None:
    """None also for kohya's "Dynamic", and for what no trainer would write."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if abs(number) <= MAX_VALUE else None
