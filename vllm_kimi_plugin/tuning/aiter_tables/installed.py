"""What the installed AITER has. Importing it needs a GPU, so only its files are read."""

import ast
import mmap
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import read_bytes
from vllm_kimi_plugin.tuning.aiter_tables.table import BLOCK_SCALE, PRESHUFFLED, Key, Row, Table, TableKind, read_tables

_TRITON_FROM = {"gfx942": 2048, "gfx950": 384}
_BUILD_TARGETS = (("gfx942", 304), ("gfx950", 256))
"""One module holds the kernels that the rows of either name, for both. Rows of other CU counts add none."""
_MODULES = {BLOCK_SCALE: "module_gemm_a8w8_blockscale.so", PRESHUFFLED: "module_gemm_a8w8_blockscale_bpreshuffle.so"}
# The keys of a module's registry. In a symbol, template arguments follow the name.
_REGISTERED = re.compile(rb"(a8w8_blockscale_\w+_v\d)\0")
_TUNER = "csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py"
_CK_TILE = re.compile(r"_1x128x128_\d+x\d+x(\d+)x(\d+)_")


@dataclass(frozen=True)
class Aiter:
    """An installation or a checkout of AITER, which is read without importing it."""

    package: Path

    @classmethod
    def find(cls) -> "Aiter | None":
        spec = find_spec("aiter")
        folders = map(Path, (spec and spec.submodule_search_locations) or ())
        return next((cls(folder) for folder in folders if (folder / "configs").is_dir()), None)

    def table(self, kind: TableKind) -> Table:
        """Return the rows of the files that AITER reads when no variable is set."""
        configs = self.package / "configs"
        paths = [*configs.glob(f"{kind.stem}.csv"), *sorted(configs.glob(f"model_configs/*{kind.stem}*.csv"))]
        return read_tables(path for path in paths if "untuned" not in path.name)

    def ck_kernels(self, kind: TableKind, table: Table) -> set[str]:
        """Return the kernel names that a row may have. AITER fails on any other. `table` is AITER's own."""
        module = Path(os.environ.get("AITER_JIT_DIR") or self.package / "jit", _MODULES[kind])
        if not module.is_file() or os.environ.get("AITER_REBUILD", "0") != "0":
            # AITER will build what our table names. Its own build has shown that these exist.
            return {row["kernelName"] for key, row in table.items() if key[:2] in _BUILD_TARGETS and is_ck(row)}
        try:
            with module.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
                return {name.decode() for name in _REGISTERED.findall(code)}
        except (OSError, ValueError) as error:
            raise PluginError(f"cannot read AITER's {module}: {error}") from error

    def tuner(self) -> Path:
        """Return the path of AITER's tuner. A wheel keeps the sources in a package of their own."""
        root = self.package.absolute().parent
        for path in (root / "aiter_meta" / _TUNER, root / _TUNER):
            if path.is_file():
                return path
        raise PluginError(
            f"neither {root} nor its aiter_meta has {_TUNER}; give --aiter a checkout of the installed version"
        )

    def fallback_from(self, kind: TableKind, gfx: str) -> int | None:
        """Return the M from which a miss runs a Triton kernel, not the fixed tile. Older versions have none."""
        source = self.package / "ops" / "gemm_op_a8w8.py"
        if kind != BLOCK_SCALE or not source.is_file():
            return None
        try:
            module = ast.parse(read_bytes(source))
        except SyntaxError as error:
            raise PluginError(f"cannot read AITER's {source}: {error}") from error
        functions = (node for node in module.body if isinstance(node, ast.FunctionDef))
        code = next((ast.unparse(node) for node in functions if node.name == "gemm_a8w8_blockscale"), "")
        # Code that we do not recognize is taken to have one.
        _, lookup, after = code.partition("get_CKGEMM_config")
        return _TRITON_FROM.get(gfx) if not lookup or "triton" in after.lower() else None


def is_ck(row: Row) -> bool:
    return row.get("libtype") == "ck"


def suits(kind: TableKind, row: Row, key: Key) -> bool:
    """Say whether a row has a CK kernel whose tile takes the shape. Shuffled weights cannot be padded along N."""
    tile = _CK_TILE.search(row.get("kernelName", "")) if is_ck(row) else None
    if tile is None or key.k % int(tile[2]) or (kind == PRESHUFFLED and key.n % int(tile[1])):
        return False
    # AITER's measurements for gfx942 never use its deeper pipeline with fewer steps than this.
    return not row["kernelName"].endswith("v3") or key.k // int(tile[2]) >= 4
