"""Import each module of the releases under its old path, and print the names that it has lost, by module."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

os.environ["VLLM_KIMI_DRY_RUN"] = "h100"
import_module("vllm_kimi_plugin").dry_run_platform()
import_module("vllm_kimi_plugin").register()

lost = {}
for path, names in (pair for file in sys.argv[1:] for pair in json.loads(Path(file).read_text()).items()):
    parent, _, last = path.rpartition(".")
    # As `from parent import last`, which takes another way through Python than `import path`.
    module = getattr(__import__(parent, fromlist=[last]), last) if parent else import_module(path)
    assert module is import_module(path), path
    assert module is sys.modules[module.__name__], path
    if missing := [name for name in names if not hasattr(module, name)]:
        lost[path] = sorted({*lost.get(path, ()), *missing})
files = {name: module.__file__ for name, module in sys.modules.items() if name.startswith("vllm_kimi_plugin")}
assert len(set(files.values())) == len({id(sys.modules[name]) for name in files}), "a file was imported twice"
print(json.dumps(lost))
