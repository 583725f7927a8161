import ast
import re
from pathlib import Path

import mypy.api
from helpers import read_output, start_python

PACKAGE = Path(__file__).parents[1] / "nnreshape"
LEVELS = [
    *("compat", "errors", "shapes", "layout", "backend", "ops", "plan", "runtime", "views"),
    *("call_spec", "buckets", "padding", "samples", "sequences", "dynamic_shapes", "functions"),
]


def get_level(name):
    """Validation uses the size types, and shape inference validates its arguments."""
    return LEVELS.index("shapes" if name == "validation" else name)


def test_imports_point_down():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        level = get_level(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nnreshape."):
                assert get_level(node.module.split(".")[1]) <= level, (path, node.module)


def test_compat_names_are_in_one_module():
    for path in {*PACKAGE.rglob("*.py"), *PACKAGE.with_name("layers").glob("*.py")}:
        found = re.findall(
            r"jax\.(?:_src|core|experimental|extend|interpreters)\b", path.read_text()
        )
        assert bool(found) == (path.name == "compat.py"), path


def test_functions_need_no_flax_and_importing_starts_no_backend():
    code = (
        "import sys, jax, nnreshape; print('flax' in sys.modules); import nnreshape.layers; "
        "jax.config.update('jax_num_cpu_devices', 3)"  # raises once a backend has started
    )
    assert read_output(start_python("-c", code)) == "False\n"


def test_type_checker_finds_the_package_and_the_mistakes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(
        "import nnreshape as nr, nnreshape.layers as nl\n"
        "nr.evaluate_shape((2, None), [-1]), nl.Pad((1, (0, 2))), nr.IndivisibleError('').divisor\n"
        "nr.evaluate_shape((2, 3), 'hello')\n"
        "nr.IndivisibleError('').no_such_fact\n"
        "nl.Rearrange('(a b) -> a b', a=2.0)\n"
    )
    # These take most of the time, and no public signature names them.
    Path("mypy.ini").write_text("[mypy-flax.*,scipy.*,jax.experimental.*]\nfollow_imports = skip")
    report, *_ = mypy.api.run(["--strict", "script.py"])
    assert re.findall(r"^script.py:(\d): error", report, re.MULTILINE) == ["3", "4", "5"]
