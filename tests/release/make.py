"""Write a release's folder with its own code: `python tests/release/make.py COMMIT CHECKOUT_OF_THAT_COMMIT`.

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
RELEASES = "9504900", "c17994a"
MEASURED_WITH = {"torch": "2.14.0", "triton": "3.8.0", "vllm": "0.35.0"}
ROWS = """gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio
gfx942,304,16,7168,2048,ck,8,0,11.5,a8w8_blockscale_1x128x128_256x16x64x256_v1,40.8,1298.2,0.0
gfx950,256,64,512,7168,cktile,3,1,9.25,a8w8_blockscale_cktile_64x64x128,50.8,453.1,0.01
"""
RACE = {1: {"w4a8": 20.0, "humming": 30.0, "marlin": 40.0}, 4096: {"w4a8": 200.0, "humming": 300.0, "marlin": 400.0}}


def write_json(path, entries):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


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
    from vllm_kimi_plugin.tuning.workloads import WORKLOADS

    from vllm_kimi_plugin.formats.dialects.compressed_tensors import KIMI_K3
    from vllm_kimi_plugin.formats.receipt import Receipt
    from vllm_kimi_plugin.hardware import NAMED_GPUS
    from vllm_kimi_plugin.integration.loading.ledger import Ledger
    from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig, Tile
    from vllm_kimi_plugin.selection.request import Layer
    from vllm_kimi_plugin.tuning import profile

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


def write_stored_since_c17994a(scratch):
    """Returns the keys of the reports that it made."""
    from vllm_kimi_plugin.tuning.workloads import WORKLOADS

    from tests.comparison.scripted import made_up_report
    from vllm_kimi_plugin.hardware import NAMED_GPUS
    from vllm_kimi_plugin.tuning import attempts, profile

    race = "int4", WORKLOADS["k2-tp8"], "fp8"
    profile.record_race(scratch, NAMED_GPUS["h200"], "NVIDIA H200", race, RACE)
    attempts.write_attempt(scratch / "attempt.json", attempts.Attempt(132, "the GPU is busy", "host:0"))
    report = made_up_report(scratch / "compare", [{1: 50.0, 4: 150.0}, {1: 60.0, 4: 200.0}], [[1, 0, 1], [1, 1, 1]])
    (scratch / "compare" / "report.json").write_text(json.dumps(report))
    return {"profile": command("profile", "export", scratch / "exported.json")}


def main(commit, release):
    target, is_first = HERE / commit, commit == RELEASES[0]
    target.mkdir(exist_ok=True)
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
    write_json(target / "names.json", surface.names())
    write_json(target / "modules.json", surface.modules())
    write_json(
        target / "interface.json",
        {
            **surface.flags(_parser()),
            "variables": {name: settings.CHOICES.get(name, ()) for name in settings.VARIABLES},
            "overlays": settings.OVERLAYS,
            "entry points": {**project["entry-points"], "console_scripts": project["scripts"]},
        },
    )
    results = {"-".join(case): program.layers(*case) for case in program.CASES}
    results["planning"] = program.planning(HERE / "config.json")
    if not is_first:
        import program_2

        results |= {"layers 2": program_2.layers(), "planning 2": program_2.planning(HERE / "config.json")}
    write_json(target / "results.json", results)

    with tempfile.TemporaryDirectory() as folder:
        os.environ[settings.DATA_DIR] = str(data := Path(folder, "data"))
        Path(folder, "rows.csv").write_text(ROWS)
        reports = {
            "plan": command("plan", HERE / "config.json", "--gpu=mi300x"),
            "tables import": command("tables", "import", Path(folder, "rows.csv")),
        }
        write_stored(data)
        reports |= {} if is_first else write_stored_since_c17994a(data)
        shutil.rmtree(target / "stored", ignore_errors=True)
        shutil.copytree(data, target / "stored", ignore=shutil.ignore_patterns(".*"))
    earlier = json.loads((HERE / RELEASES[0] / "reports.json").read_text())
    write_json(target / "reports.json", earlier | reports)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
