"""What the installed AITER has. Importing it needs a GPU, so only its files are read."""

import ast
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from vllm_kimi_plugin.tuning.aiter_tables.table import BLOCK_SCALE, PRESHUFFLED, Key, Kind, Row, Table, read_tables

_TRITON_FROM = {"gfx942": 2048, "gfx950": 384}
_CK_TILE = re.compile(r"_1x128x128_\d+x\d+x(\d+)x(\d+)_")


@dataclass(frozen=True)
class Aiter:
    package: Path

    @classmethod
    def find(cls) -> "Aiter | None":
        spec = find_spec("aiter")
        folders = map(Path, (spec and spec.submodule_search_locations) or ())
        return next((cls(folder) for folder in folders if (folder / "configs").is_dir()), None)

    def table(self, kind: Kind) -> Table:
        """From the files that AITER reads when no variable is set."""
        configs = self.package / "configs"
        paths = [*configs.glob(f"{kind.stem}.csv"), *sorted(configs.glob(f"model_configs/*{kind.stem}*.csv"))]
        return read_tables(path for path in paths if "untuned" not in path.name)

    def fallback_from(self, kind: Kind, gfx: str) -> int | None:
        """The M from which a miss runs a Triton kernel, and not the fixed tile. Older versions have none."""
        source = self.package / "ops" / "gemm_op_a8w8.py"
        if kind != BLOCK_SCALE or not source.is_file():
            return None
        functions = (node for node in ast.parse(source.read_bytes()).body if isinstance(node, ast.FunctionDef))
        code = next((ast.unparse(node) for node in functions if node.name == "gemm_a8w8_blockscale"), "")
        # Code that we do not recognize is taken to have one.
        _, lookup, after = code.partition("get_CKGEMM_config")
        return _TRITON_FROM.get(gfx) if not lookup or "triton" in after.lower() else None


def suits(kind: Kind, row: Row, key: Key) -> bool:
    """Whether it is a CK kernel whose tile takes the shape. Shuffled weights cannot be padded along N."""
    tile = _CK_TILE.search(row.get("kernelName", "")) if row.get("libtype") == "ck" else None
    if tile is None or key.k % int(tile[2]) or (kind == PRESHUFFLED and key.n % int(tile[1])):
        return False
    # AITER's measurements for gfx942 never use its deeper pipeline with fewer steps than this.
    return not row["kernelName"].endswith("v3") or key.k // int(tile[2]) >= 4
