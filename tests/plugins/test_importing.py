"""A set of plugins loads whole or reports every error."""

import json

import pytest

import inferloom
from tests.plugins.networks import EVERYTHING, build

LISTINGS = "operators kernels activations fusing_rules prototypes stand_ins passes backends weights_loaders plugins"
HEAD = "PLUGIN_API = 1\ndef register(registry):\n    registry.add_activation('test.Early', lambda call, x: x)\n    "

BROKEN = {
    "raises": (HEAD + "1 / 0", r"ZeroDivisionError: division by zero \(.*raises.py, line 4\)"),
    "exits": (HEAD + "raise SystemExit(3)", "SystemExit: 3"),
    "syntax": ("def register(:", "SyntaxError: .*syntax.py, line 1"),
    "imports": ("import nowhere_at_all", "No module named 'nowhere_at_all'"),
    "empty": ("PLUGIN_API = 1", r"a function register\(registry\)"),
    "unversioned": ("def register(registry): pass", "must state the API version"),
    "future": ("PLUGIN_API = 2\ndef register(registry): pass", "needs plugin API 2, and this release has 1"),
    "twice": (HEAD + "registry.add_activation('test.Early', abs)", "the operator 'test.Early' is already registered"),
    "another": (HEAD + "registry.add_activation('test.Snake', abs)", "the operator 'test.Snake' is already registered"),
    "built_in": (HEAD + "registry.add_pass('prune', print)", "the pass 'prune' is already registered"),
    "standard": (HEAD + "registry.add_activation('Relu', abs)", "a domain of its own"),
    "pattern": (HEAD + "registry.add_fusing_rule('r', pattern='Add(x,', replacement='Neg(x)')", "cannot be read"),
    "stray": (HEAD + "registry.add_fusing_rule('r', pattern='Neg(x)', replacement='Neg(z)')", "reads z"),
    "sourceless": (HEAD + "registry.add_prototype('a.B', inputs=['x'], shapes=print)", "needs `loops`"),
    "backend": (HEAD + "registry.add_backend('mine', dict)", "a subclass of Backend"),
    "argument": (HEAD + "registry.add_stand_in('a.B', input=1)", r"unexpected keyword .*argument.py, line 4"),
}


def listed(registry):
    return {name: getattr(registry, name)() for name in LISTINGS.split()}


def test_a_set_with_broken_plugins_reports_each_and_registers_nothing(registry, tmp_path):
    before = listed(registry)
    for name, (text, _) in BROKEN.items():
        (tmp_path / f"{name}.py").write_text(text)
    with pytest.raises(inferloom.Error) as failure:
        registry.import_plugins(EVERYTHING, *(tmp_path / f"{name}.py" for name in BROKEN), "no_module", "no/file.py")
    for name, (_, message) in BROKEN.items():
        failure.match(rf"\n  {name}: .*{message}")
    failure.match("no_module: .*No module named")
    failure.match("file: there is no Python file or package at")
    assert len(str(failure.value).splitlines()) == 1 + len(BROKEN) + 2
    assert listed(registry) == before
    with pytest.raises(inferloom.Error, match="no back end can run"):
        inferloom.load(build("y = test.Snake(x)", {"x": "float[n]"}))

    registry.import_plugins(EVERYTHING)
    assert inferloom.load(build("y = test.Snake(x)", {"x": "float[n]"})).run({"x": [0]})["y"] == [0]


def test_an_empty_set_and_a_plugin_that_is_loaded_change_nothing(registry, monkeypatch):
    registry.import_plugins(EVERYTHING)
    before = listed(registry)
    registry.import_plugins()
    registry.import_plugins(str(EVERYTHING), "tests.plugins.everything")
    assert listed(registry) == before


def test_a_file_saved_on_windows_loads(registry, tmp_path):
    (tmp_path / "my plugin.py").write_text(HEAD + "pass\n", encoding="utf-8-sig", newline="\r\n")
    registry.import_plugins(tmp_path / "my plugin.py")
    assert (registry.plugins()[-1].name, registry.plugins()[-1].provides) == ("my plugin", ("test.Early",))


def test_a_weights_loader_is_chosen_by_the_files_suffix(registry, tmp_path):
    registry.import_plugins(EVERYTHING)
    model, file = build("y = Mul(x, w)", {"x": "float[2]"}, {"w": "float[2]"}), tmp_path / "tuned.JSON"
    file.write_text(json.dumps({"w": [2, 3]}))
    assert inferloom.load(model, weights=file).run({"x": [1, 10]})["y"].tolist() == [2, 30]
    file.write_text("[]")
    with pytest.raises(inferloom.Error, match=r"is not a whole \.json file: AttributeError"):
        inferloom.load(model, weights=file)
