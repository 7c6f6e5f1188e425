"""PEFT configurations, from a file's header or from `adapter_config.json` beside it."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

from loragraft.adapters.patterns import MatchBudget, ModulePatterns
from loragraft.errors import AdapterError
from loragraft.files.header import Header, parse_json, refusal

CONFIG_FILE = "adapter_config.json"
MAX_CONFIG_BYTES = 4 << 20
_HEADER_ENTRY = "lora_adapter_metadata"
_METHODS = ("LORA", "LOHA", "LOKR", "OFT", "IA3")
# LoRA variants whose keys look ordinary, while their forward is not.
_VARIANTS = {
    "alora_invocation_tokens": "Activated LoRA",
    "arrow_config": "Arrow",
    "use_qalora": "QALoRA",
    "use_bdlora": "BD-LoRA",
}
_SWITCHES = {"true": True, "false": False}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class PeftConfig:
    """PEFT's settings for one component, which GroupValues asks for a module's alpha and rank.

    A bad value raises AdapterError only once something asks for it.
    """

    def __init__(self, path: Path, source: str, fields: dict[str, Any], budget: MatchBudget) -> None:
        self._path, self.source, self._budget = path, source, budget
        self._patterns: dict[str, ModulePatterns] = {}
        # Writers that keep only strings in a header write their switches so too.
        self.fields = fields = {
            name: _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value
            for name, value in fields.items()
        }
        method = str(fields.get("peft_type") or "LORA").removeprefix("PeftType.").upper()
        variants = [name for setting, name in _VARIANTS.items() if fields.get(setting)]
        if variants or method not in _METHODS:
            name = variants[0] if variants else method[:40]
            raise refusal(path, f"{source} says that this is PEFT's {name}, which is not supported")

    @property
    def is_eora(self) -> bool:
        """Whether GPTQModel wrote this. It ignores alpha, even where `rank_pattern` applies.

        It sets alpha to r, and omits fields that PEFT always writes (seen in GPTQModel 7.7).
        """
        get = self.fields.get
        by_peft = "inference_mode" in self.fields or get("alpha_pattern") or get("use_rslora")
        equal = get("r") is not None and get("lora_alpha") == get("r")
        return self.source == CONFIG_FILE and equal and bool(get("rank_pattern")) and not by_peft

    @property
    def changed_base(self) -> str | None:
        """The initialisation, if it is one that trains against altered base weights."""
        start = self.fields.get("init_lora_weights")
        return start[:40] if isinstance(start, str) and start.startswith(_CHANGES_THE_BASE) else None

    def alpha(self, module: str) -> float | None:
        default = "lora_alpha" if "lora_alpha" in self.fields else "alpha"
        return self._for_module(module, "alpha_pattern", default)

    def rank(self, module: str) -> float | None:
        return self._for_module(module, "rank_pattern", "r")

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.fields.get(name)
        if value not in (None, True, False):
            raise refusal(self._path, f"{name} in {self.source} is neither true nor false; correct it")
        return default if value is None else bool(value)

    def number(self, name: str) -> float | None:
        return self._number(name, self.fields.get(name))

    def _for_module(self, module: str, table: str, default: str) -> float | None:
        values = self.fields.get(table) or {}
        if not isinstance(values, dict):
            raise refusal(self._path, f"{table} in {self.source} is not a mapping")
        try:
            if table not in self._patterns:
                self._patterns[table] = ModulePatterns(list(values), self._budget)
            hit = self._patterns[table].first_match(module)
        except ValueError as error:
            raise refusal(self._path, f"{table} in {self.source}: {error}") from error
        return self.number(default) if hit is None else self._number(table, values[hit])

    def _number(self, name: str, value: object) -> float | None:
        if value is None:
            return None
        if isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value):
            return float(value)
        raise refusal(self._path, f"{name} in {self.source} is not a finite number")


class PeftConfigs:
    """Every PeftConfig that comes with a file, in its header or beside it. FileContents holds them."""

    def __init__(self, header: Header) -> None:
        budget, path = MatchBudget(), header.path
        fields: dict[str, dict[str, Any]] = {}
        for name, value in _parse(path, _HEADER_ENTRY, header.metadata.get(_HEADER_ENTRY)).items():
            component, _, setting = name.rpartition(".")
            fields.setdefault(component, {})[setting] = value
        self._own = {name: PeftConfig(path, _HEADER_ENTRY, f, budget) for name, f in fields.items()}
        self._header = header
        # A config left in a folder of many adapters must not rescale those of other writers.
        by_peft = path.stem.lower() == "adapter_model" or any("base_model.model." in e.key for e in header.entries)
        beside = _read_beside(header) if by_peft else {}
        self._beside = [PeftConfig(path, CONFIG_FILE, beside, budget)] if beside else []
        listed = (config.fields.get("modules_to_save") for config in self.all())
        self._saved_whole = {str(name) for names in listed if isinstance(names, list) for name in names}

    def of(self, *components: str) -> list[PeftConfig]:
        """The header's for the first of `components` that has one, then the file beside."""
        own = [self._own[name] for name in (*components, "") if name in self._own]
        return own[:1] + self._beside

    @cached_property
    def state_alpha(self) -> bool:
        return any(config.fields.keys() & {"lora_alpha", "alpha"} and not config.is_eora for config in self.all())

    def unread(self) -> dict[str, Any]:
        """The fields of a config that lies beside the file, but is not taken to be its own."""
        try:
            return {} if self._beside else _read_beside(self._header)
        except AdapterError:
            return {}

    def saves_whole(self, module: str) -> bool:
        """Whether PEFT trained this module in full, and saved its weight in place of factors."""
        words = module.split(".")
        return any(".".join(words[n:]) in self._saved_whole for n in range(len(words))) if self._saved_whole else False

    def all(self) -> list[PeftConfig]:
        return [*self._own.values(), *self._beside]


def config_beside(path: Path) -> Path | None:
    """Looked for beside the name first: the hub's cache links both files to unrelated blobs."""
    places = (path.with_name(CONFIG_FILE), path.resolve().with_name(CONFIG_FILE))
    return next((place for place in places if place.is_file()), None)


def _read_beside(header: Header) -> dict[str, Any]:
    path = header.path
    place = config_beside(path) if header.held is None else None
    if place is None:
        return {}
    try:
        with place.open("rb") as file:
            return _parse(path, CONFIG_FILE, file.read(MAX_CONFIG_BYTES + 1))
    except OSError as error:
        raise refusal(path, f"{CONFIG_FILE} cannot be read ({error.strerror})") from error


def _parse(path: Path, source: str, text: bytes | str | None) -> dict[str, Any]:
    if text is None:
        return {}
    if len(text) > MAX_CONFIG_BYTES:
        raise refusal(path, f"{source} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
    try:
        fields = parse_json(text)
    except ValueError as error:
        raise refusal(path, f"{source} is not valid JSON ({error})") from error
    if not isinstance(fields, dict):
        raise refusal(path, f"{source} is not a JSON object")
    return fields
