"""Where a file's name exists in the model, but means another layer there. Shapes can't show that."""

import re
from collections.abc import Iterable, Mapping

from loragraft.adapters import dialects
from loragraft.adapters.architectures.table import Architecture, flatten
from loragraft.adapters.families import Misfit
from loragraft.adapters.file_contents import FileContents
from loragraft.adapters.layer_index import LayerIndex

_BLOCK = re.compile(r"(?P<single>single_)?(?:transformer_|double_)?blocks[._](?P<index>\d{1,4})(?=[._])")


class Renaming:
    """Corrects one file's paths for one denoiser, before `bind` looks them up. `warnings` are its doubts.

    The file may be for a version with other block numbers, or in a naming that has two layers the other way round.
    """

    def __init__(self, contents: FileContents, denoiser: LayerIndex | None) -> None:
        self.warnings: list[str] = []
        self._denoiser = denoiser
        self._block_numbers: dict[int, int] | None = None
        self._exchanged: dict[str, str] = {}
        if denoiser is None or denoiser.recognised is None:
            return
        architecture = denoiser.recognised[0]
        paths = [flatten(parsed.path) for parsed in contents.parsed_names.values() if _is_denoisers(parsed)]
        if architecture.exchanged and any(map(denoiser.is_alias, paths)):
            first, second = architecture.exchanged
            self._exchanged = {first: second, second: first}
        if architecture.shallower or architecture.growth:
            self._compare_depths(architecture, paths, denoiser.flat_names)

    def path_in(self, names: LayerIndex, parsed: dialects.ParsedName) -> str:
        """Raises Misfit for a block that the model lacks."""
        path = parsed.path
        block = _BLOCK.match(path)
        if block is None or names is not self._denoiser or not _is_denoisers(parsed):
            return path
        stack, index, leaf = path[: block.start("index")], int(block["index"]), path[block.end() :]
        if self._block_numbers is not None:
            if index not in self._block_numbers:
                raise Misfit("its block was added in a deeper version of this model")
            index = self._block_numbers[index]
        return f"{stack}{index}{leaf[0]}{self._exchanged.get(leaf[1:], leaf[1:])}"

    def _compare_depths(self, architecture: Architecture, paths: list[str], model_names: Iterable[str]) -> None:
        filled, present = _blocks(paths), _blocks(model_names)
        for name, depths in architecture.shallower.items():
            whole = [set(range(depth)) for depth in depths]
            if filled == whole != present and all(map(set.issubset, whole, present)):
                self.warnings.append(
                    f"it fills exactly the blocks of {name}, and this model has more; "
                    f"if it was trained on {name}, it is on the wrong blocks: load that model"
                )
        if architecture.growth and filled[0]:
            self._follow_growth(_versions(architecture.growth), filled[0], len(present[0]))

    def _follow_growth(self, versions: dict[int, list[object]], filled: set[int], model_depth: int) -> None:
        depth = max(filled) + 1
        if model_depth not in versions or depth == model_depth:
            return
        if depth in versions:
            places = {block: index for index, block in enumerate(versions[model_depth])}
            self._block_numbers = {i: places[block] for i, block in enumerate(versions[depth]) if block in places}
            if len(filled) < depth:
                self.warnings.append(
                    f"it has only some blocks, and ends at block {depth - 1}, so it is taken to be for the version "
                    f"with {depth} blocks and moved to their places in this one, which has {model_depth}"
                )
        elif any(depth < other < model_depth for other in versions):
            self.warnings.append(
                f"it ends at block {depth - 1} of {model_depth}, so it may be for a shallower version of this model, "
                "whose blocks have other numbers; if so, load that version"
            )


def _is_denoisers(parsed: dialects.ParsedName) -> bool:
    return not dialects.is_text(parsed.component) and parsed.component != dialects.CONDITIONER


def _blocks(names: Iterable[str]) -> list[set[int]]:
    """The indices of the joint blocks, and of the single ones."""
    found: list[set[int]] = [set(), set()]
    for block in filter(None, map(_BLOCK.match, names)):
        found[bool(block["single"])].add(int(block["index"]))
    return found


def _versions(growth: Mapping[int, tuple[int, ...]]) -> dict[int, list[object]]:
    """Each version's blocks, by its depth. A block that two versions share is the same object in both."""
    first = min(growth)
    blocks = [object() for _ in range(first - len(growth[first]))]
    versions = {len(blocks): blocks}
    for depth, inserted in sorted(growth.items()):
        inherited = iter(blocks)
        blocks = versions[depth] = [object() if index in inserted else next(inherited) for index in range(depth)]
    return versions
