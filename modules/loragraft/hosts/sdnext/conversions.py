"""The tab's jobs that write a LoRA into the WebUI's Lora folder: export, restore, resize, merge and extract."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft.hosts.sdnext import builtin
from loragraft.hosts.sdnext.job_steps import Images, any_graft, hosting_graft
from loragraft.hosts.sdnext.jobs import Job, JobError, JobResult
from loragraft.hosts.sdnext.network import Network
from loragraft.hosts.sdnext.outcome import fidelity_of
from loragraft.hosts.sdnext.request import Request, describe
from loragraft.prompts.request import unique_spelling
from loragraft.prompts.tags import parse_tag, split_prompt
from loragraft.settings import Use
from modules import devices, shared

if TYPE_CHECKING:
    from loragraft.convert.conversion import Conversion, Output
    from loragraft.graft import ShellGraft
    from loragraft.report import Report

FILE_STEM = re.compile(r"\w[\w .,()+-]{0,99}")
"""What every system takes as a file's name and SD.Next as a tag's."""
USE_THE_MODEL = "load the model that it is for, and choose 'Use it' under 'Loaded model'"


@dataclass(frozen=True)
class NewLora:
    """The file that the user asks for, and how it is to be made.

    rank: the most that a layer gets. keep: if given, a layer gets the least rank that keeps this share.
    with_model: the loaded model lends its weights and calibration.
    refining: if given, these are generated with a draft on, and the file is compressed for what the layers were fed.
    """

    name: str
    rank: int
    keep: float | None = None
    with_model: bool = True
    refining: Images | None = None

    def free_path(self) -> Path:
        stem = self.name.strip().removesuffix(".safetensors").rstrip()
        if not FILE_STEM.fullmatch(stem):
            raise JobError("Give the new file a name of letters, digits, spaces and dashes.")
        taken = builtin.file_with_tag_name(stem)
        if taken is not None:
            raise JobError(f"{taken} exists already, and a tag can't tell the two apart: choose another name.")
        return builtin.folder() / f"{stem}.safetensors"

    def output(self, path: Path) -> Output:
        from loragraft.convert.conversion import Output

        return Output(path, self.rank, self.keep, builtin.reader(self.with_model))


class Conversions:
    """Each public method is a job for `JobBoard.run`, and leaves no file if it fails or is stopped."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def export(self, job: Job, new: NewLora) -> JobResult:
        """The last request that loragraft hosted."""
        from loragraft.convert.export import export_request
        from loragraft.hosting.request import parse

        path = new.free_path()
        with hosting_graft(job, self._network) as graft:
            source = self._network.last.last_hosted
            if source is None:
                raise JobError("There is nothing to export: generate with the adapters first.")
            if source.model != job.model:
                raise JobError("The last request was made with an earlier model: generate with this one first.")
            uses = source.outcome.uses
            report = _convert(job, graft, partial(export_request, parse(uses)), new, path, _trigger_words(uses))
        return _saved(path, report, source.tags)

    def restore(self, job: Job, checkpoint: str | None, new: NewLora) -> JobResult:
        """What undoes the loaded model's quantization error, given one of the WebUI's checkpoints."""
        path = new.free_path()
        reference = _checkpoint(checkpoint, "the checkpoint that has this model's float weights")
        with hosting_graft(job, self._network) as graft:
            reader = builtin.reader(with_model=True)
            report = graft.restore(reference, path, rank=new.rank, progress=job.report, reader=reader)
        return _saved(path, report, str(checkpoint))

    def resize(self, job: Job, name: str | None, new: NewLora) -> JobResult:
        from loragraft.convert.merge import resize
        from loragraft.hosting.request import parse

        if not name:
            raise JobError("Choose the adapter to resize.")
        return self._from_tags(job, [[name, "1"]], lambda uses: partial(resize, parse(uses)[0]), new)

    def merge(self, job: Job, prompt: str, new: NewLora) -> JobResult:
        """The sum of a prompt's tags. Its other words don't count."""
        from loragraft.convert.merge import merge
        from loragraft.hosting.request import parse

        tags = [tag.text[1:-1].split(":")[1:] for tag in split_prompt(prompt)[1]]
        if not tags:
            raise JobError("Give the adapters to merge as tags, such as <lora:ink:0.8> <lora:anna:1>.")
        return self._from_tags(job, tags, lambda uses: partial(merge, parse(uses)), new)

    def extract(self, job: Job, base: str | None, tuned: str | None, new: NewLora) -> JobResult:
        """The difference of two of the WebUI's checkpoints. Neither is loaded."""
        from loragraft.convert.extract import extract

        path = new.free_path()
        pair = _checkpoint(base, "the base checkpoint"), _checkpoint(tuned, "the fine-tuned checkpoint")
        if base == tuned:
            raise JobError("The base and the fine-tune are one checkpoint: choose two.")
        if new.with_model:
            with any_graft(job, self._network) as graft:
                report = _convert(job, graft, partial(extract, *pair), new, path)
        else:
            report = _convert_without_model(job, partial(extract, *pair), new, path)
        return _saved(path, report, f"{tuned} less {base}")

    def _from_tags(
        self, job: Job, tags: Sequence[Sequence[str]], of: Callable[[Mapping[str, Use]], partial[Report]], new: NewLora
    ) -> JobResult:
        path, warnings = new.free_path(), []
        if new.with_model:
            with any_graft(job, self._network) as graft:
                request = Request(tags, 1, self._network.session.require_model(), text_encoders=True)
                uses, warnings = request.uses(), request.warnings
                if not uses:
                    raise JobError("; ".join(warnings) or "Every tag is at strength 0: give one a strength.")
                report = _convert(job, graft, of(uses), new, path, _trigger_words(uses))
        else:
            uses = _plain_uses(tags)
            report = _convert_without_model(job, of(uses), new, path)
        size = sum(Path(file).stat().st_size for file in uses)
        source = " ".join(f"<lora:{':'.join(fields)}>" for fields in tags)
        return _saved(path, report, f"{source} ({_size(size)})", warnings)


def _convert(
    job: Job, graft: ShellGraft, conversion: Conversion, new: NewLora, path: Path, trigger_words: Sequence[str] = ()
) -> Report:
    if new.refining is None:
        return graft.convert(conversion, new.output(path), job.report)
    if graft.settings.calibration == "off":
        raise JobError("Refining is calibrating, which is off: choose statistics in Settings, or don't refine.")
    refine = partial(_generate_with_draft, job, new.refining, trigger_words)
    return graft.convert(conversion, new.output(path), job.report, refine)


def _generate_with_draft(job: Job, images: Images, trigger_words: Sequence[str]) -> None:
    doing, prompts = job.name, images.chosen_prompts()
    job.name = f"{doing}, generating with a draft"
    builtin.clear_prompt_caches()  # the draft may change a text encoder
    try:
        for seed, prompt in enumerate(prompts):
            job.report(seed, len(prompts))
            images.generate(prompt if images.prompts else ", ".join([*trigger_words, prompt]), seed, as_mounted=True)
    finally:
        builtin.clear_prompt_caches()
    job.name = f"{doing} again"
    job.report(0, 1)


def _convert_without_model(job: Job, conversion: partial[Report], new: NewLora, path: Path) -> Report:
    from loragraft.convert.naming import NeedsModel

    with job.turn():  # a generation would compete for the GPU's memory
        job.model = None
        try:
            return conversion(new.output(path), None, job.report, devices.device)
        except NeedsModel as error:
            raise JobError(f"{error}: {USE_THE_MODEL}.") from error


def _plain_uses(tags: Sequence[Sequence[str]]) -> dict[str, Use]:
    """Without a model, a tag can say no more than its strength."""
    uses: dict[str, Use] = {}
    for fields in tags:
        tag = parse_tag(fields, shared.opts.extra_networks_default_multiplier)
        if tag.keys or tag.expert or tag.ignored or tag.is_scheduled:
            raise JobError(f"{tag.text} has more than a strength: leave that out, or {USE_THE_MODEL}.")
        (file,) = builtin.files([tag.name])
        if file is None:
            raise JobError(builtin.unknown_name(tag.name))
        uses[unique_spelling(file.filename, list(uses))] = Use(tag.text_encoder.at(0, 1))
    return uses


def _checkpoint(name: str | None, role: str) -> str:
    path = builtin.checkpoints().get(name or "")
    if path is None:
        raise JobError(f"Choose {role}.")
    return path


def _trigger_words(uses: Mapping[str, Use]) -> list[str]:
    return list(dict.fromkeys(word for path in uses for word in describe(path).trigger_words))


def _saved(path: Path, report: Report, source: str, warnings: Sequence[str] = ()) -> JobResult:
    builtin.rescan()
    about = f"{_size(path.stat().st_size)}, {fidelity_of(report.adapters).headline}"
    words = describe(str(path)).trigger_words
    triggers = f", with its trigger words: {', '.join(words)}" if words else ""
    message = f"Saved {path.name} ({about}) from {source}. Use it as <lora:{path.stem}:1>{triggers}."
    return JobResult(f"{message} A lower rank makes it smaller.", path.exists, warnings=[*warnings, *report.warnings])


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{max(1, round(count / 1e3))} kB"
