"""Write this folder's files with a release's own code: `python tests/release/make.py CHECKOUT_OF_THE_RELEASE`.

The keys of reports that need a GPU or a server are not made here. In reports.json they follow that release's source.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
STORED = HERE / "stored"
MEASURED_WITH = {"torch": "2.14.0", "triton": "3.8.0", "vllm": "0.35.0"}
ROWS = """gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio
gfx942,304,16,7168,2048,ck,8,0,11.5,a8w8_blockscale_1x128x128_256x16x64x256_v1,40.8,1298.2,0.0
gfx950,256,64,512,7168,cktile,3,1,9.25,a8w8_blockscale_cktile_64x64x128,50.8,453.1,0.01
"""


def write_json(name, entries):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def keys_of(report):
    """A list stands for its items."""
    if isinstance(report, list):
        return {key: value for item in report for key, value in (keys_of(item) or {}).items()} or None
    if not isinstance(report, dict):
        return None
    return {key: None if key in ("rejected", "sets", "options") else keys_of(value) for key, value in report.items()}


def command(*arguments):
    from vllm_kimi_plugin.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*map(str, arguments), "--json"]) == 0
    return keys_of(json.loads(out.getvalue()))


def write_stored(scratch):
    import torch

    from vllm_kimi_plugin.formats.dialects.compressed_tensors import KIMI_K3
    from vllm_kimi_plugin.formats.receipt import Receipt
    from vllm_kimi_plugin.hardware import NAMED_GPUS
    from vllm_kimi_plugin.integration.loading.ledger import Ledger
    from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig, Tile
    from vllm_kimi_plugin.selection.request import Layer
    from vllm_kimi_plugin.tuning import profile
    from vllm_kimi_plugin.tuning.workloads import WORKLOADS

    profile.installed_versions = lambda: MEASURED_WITH
    tile, shape = Tile(16, 128, 4, 3, max_registers=128), WORKLOADS["k3-tp8"]
    for tokens in TOKEN_BUCKETS:
        times = {"w4a8": 10.0 + tokens, "humming": 20.0 + tokens, "marlin": 30.0 + tokens}  # Made up.
        measurement = profile.Measurement(MoEConfig(tile, tile, tokens > 256), times)
        profile.record_measurement(scratch, NAMED_GPUS["h100"], "mxfp4", shape, tokens, measurement)
    dense = profile.Measurement(tile, {"w4a8": 5.0})
    profile.record_measurement(scratch, NAMED_GPUS["h100"], "nvfp4", WORKLOADS["k2-mlp-down-tp8"], 1, dense)
    receipt = Receipt.compare(torch.tensor([[0.0, 4.0]]), torch.tensor([[3.0, 4.0]]))
    Ledger(scratch / "receipt.json").expect(Layer(KIMI_K3, shape), "w4a8", "layers.1")(receipt)
    shutil.rmtree(STORED, ignore_errors=True)
    shutil.copytree(scratch, STORED, ignore=shutil.ignore_patterns(".*"))


def main(release):
    sys.path.insert(0, str(release))
    os.environ["TRITON_INTERPRET"] = "1"
    import program
    import surface
    from vllm_kimi_plugin.dryrun.interpreter import fix_interpreter

    from vllm_kimi_plugin import settings
    from vllm_kimi_plugin.cli.main import _parser

    assert Path(settings.__file__).is_relative_to(release)
    fix_interpreter()
    project = tomllib.loads((release / "pyproject.toml").read_text())["project"]
    write_json("names.json", surface.names())
    write_json(
        "interface.json",
        {
            **surface.flags(_parser()),
            "variables": {name: settings.CHOICES.get(name, ()) for name in settings.VARIABLES},
            "overlays": settings.OVERLAYS,
            "entry points": {**project["entry-points"], "console_scripts": project["scripts"]},
        },
    )
    results = {"-".join(case): program.layers(*case) for case in program.CASES}
    write_json("results.json", {**results, "planning": program.planning(HERE / "config.json")})

    with tempfile.TemporaryDirectory() as folder:
        os.environ[settings.DATA_DIR] = str(data := Path(folder, "data"))
        Path(folder, "rows.csv").write_text(ROWS)
        reports = {
            "plan": command("plan", HERE / "config.json", "--gpu=mi300x"),
            "tables import": command("tables", "import", Path(folder, "rows.csv")),
        }
        write_stored(data)
    write_json("reports.json", json.loads((HERE / "reports.json").read_text()) | reports)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
