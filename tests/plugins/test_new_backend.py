"""`ferrule new-backend` writes a package that works unedited, and overwrites nothing."""

import shutil
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from ferrule.core.errors import ConfigError
from ferrule.core.plugins import Plugins
from tests.models.test_families import CASES, FAMILIES
from tests.models.test_pooling import EMBEDDERS, SHORT, embedded, save_embedder
from tests.plugins.installing import pip_install, run_ferrule, run_python
from tests.support.checkpoints import SMOLLM2, save_tiny_model
from tests.support.cli import run_cli
from tests.support.engines import Reference, generate, greedy, open_engine, pool, random_prompts
from tests.support.servers import run_server

CHECKOUT = Path(__file__).parents[2]
DEVICES = {"torch": "acme-npu2", "numpy": "widest-name-of-24-chars0"}


def new_backend(*arguments, runtime=None):
    flags = [] if runtime is None else ["--runtime", runtime]
    return run_cli("new-backend", *flags, "--", *arguments).output


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    root = tmp_path_factory.mktemp("generated")
    folders = {runtime: root / f"on {runtime}" for runtime in DEVICES}
    for runtime, folder in folders.items():
        new_backend(DEVICES[runtime], folder, runtime=runtime)
    return folders


@pytest.fixture(scope="module")
def installed(projects, tmp_path_factory):
    return pip_install(tmp_path_factory.mktemp("site"), *projects.values())


@pytest.fixture
def open_on_both(installed, monkeypatch):
    """Returns a function that yields an engine on each installed backend, in this process."""
    monkeypatch.syspath_prepend(installed)
    plugins = Plugins.discover()

    def engines(model):
        for device in DEVICES.values():
            with open_engine(model, plugins, device=device, max_num_batched_tokens=64) as engine:
                yield engine

    return engines


def test_the_default_folder_is_named_after_the_distribution(tmp_path):
    output = new_backend("acme")
    assert f"pip install --editable {tmp_path}/ferrule-acme\n" in output
    assert (tmp_path / "ferrule-acme/src/ferrule_acme/backend.py").is_file()


@pytest.mark.parametrize(
    ("flag", "runtime"), [(None, "torch"), ("TORCH", "torch"), ("NumPy", "numpy")]
)
def test_the_runtime_is_torch_unless_one_is_named_in_any_case(flag, runtime, tmp_path):
    new_backend("acme", runtime=flag)
    source = (tmp_path / "ferrule-acme/src/ferrule_acme/backend.py").read_text()
    assert f'runtime = "{runtime}"' in source


@pytest.mark.parametrize("runtime", ["jax", "", "../template/torch"])
def test_another_runtime_is_refused(runtime, tmp_path):
    with pytest.raises(ConfigError, match=r"has no template: choose torch .* or numpy"):
        new_backend("acme", runtime=runtime)
    assert not any(tmp_path.iterdir())


def test_the_numpy_backend_takes_at_most_100_lines(tmp_path):
    new_backend("w" * 24, runtime="numpy")
    assert 0 < sum(path.read_text().count("\n") for path in tmp_path.rglob("*.py")) <= 100


@pytest.mark.parametrize(
    "name", ["", "Acme", "2x", "a_b", "a--b", "a-", "../up", "a b", "acme\n", "é", "a" * 25]
)
def test_a_malformed_name_is_refused(name, tmp_path):
    with pytest.raises(ConfigError, match="cannot name a device: start with a letter"):
        new_backend(name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "owner"), [("auto", "Ferrule"), ("cpu", "ferrule:cpu"), ("flex", "ferrule_flex")]
)
def test_a_taken_name_is_refused(name, owner):
    with pytest.raises(ConfigError, match=f"'{name}' is taken.*{owner}"):
        new_backend(name)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for folder in (".", "README.md"):
        with pytest.raises(ConfigError, match=f"'{folder}' already exists"):
            new_backend("acme", folder)
    with pytest.raises(ConfigError, match=r"cannot write 'README\.md/acme': Not a directory"):
        new_backend("acme", "README.md/acme")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("command", [["check"], ["format", "--check"]])
def test_the_code_is_as_clean_as_ferrules_own(projects, command, tmp_path):
    new_backend("a", runtime="numpy")  # lines wrap otherwise around a short name
    sources = [project / "src" for project in (*projects.values(), tmp_path / "ferrule-a")]
    settings = ["--no-cache", "--config", CHECKOUT / "pyproject.toml"]
    done = run_python(tmp_path, "-m", "ruff", *command, *settings, *sources)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.extended
def test_the_code_passes_strict_mypy(projects):
    packages = [next(project.glob("src/*/__init__.py")).parent for project in projects.values()]
    done = run_python("", "-m", "mypy", *packages, cwd=CHECKOUT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_templates_ship_in_the_wheel(tmp_path):
    """Builds a wheel without `setup.py`, so that no kernel is compiled."""
    source = tmp_path / "source"
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    for folder in project["tool"]["setuptools"]["package-dir"].values():
        (source / folder).mkdir(parents=True)
    shutil.copytree(CHECKOUT / "ferrule/new_backend", source / "ferrule/new_backend")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    done = run_python(source, "-m", "build", "--wheel", "--no-isolation", source)
    assert done.returncode == 0, done.stdout + done.stderr
    shipped = zipfile.ZipFile(next(source.glob("dist/*.whl"))).namelist()
    templates = {str(path.relative_to(source)) for path in source.glob("ferrule/**/*.tmpl")}
    assert "ferrule/new_backend/template/numpy/device.py.tmpl" in templates
    assert templates <= set(shipped)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "selection"),
    [
        # The torch backend's other ops are those of `--device portable`.
        ("torch", "packaging or attention or llama"),
        ("numpy", "packaging or activation or noise or llama"),
        *(pytest.param(name, "", id=f"{name}-all", marks=pytest.mark.extended) for name in DEVICES),
    ],
)
def test_its_own_tests_pass(projects, installed, runtime, selection):
    done = run_python(installed, "-m", "pytest", "-q", "-k", selection, cwd=projects[runtime])
    assert done.returncode == 0, done.stdout
    assert " passed" in done.stdout
    assert "RuntimeWarning" not in done.stdout


@pytest.mark.slow
@pytest.mark.extended
def test_the_numbered_places_are_all_that_another_library_needs(tmp_path):
    """Moves the NumPy backend to a device of array-api-strict, which refuses NumPy's arrays."""
    new_backend("acme", runtime="numpy")
    path = tmp_path / "ferrule-acme/src/ferrule_acme/device.py"
    source = path.read_text()
    for old, new in {
        "import numpy": "import array_api_strict as strict\nimport numpy",
        "xp = np": "xp, device = strict, strict.Device('device1')",
        "x.astype(dtype, copy=False)": "strict.astype(x, dtype)",
        "table[indices] = values": "table._array[tuple(i._array for i in indices)] = values._array",
        "return array\n": "return strict.asarray(array, device=self.runtime.device)\n",
        "np.asarray(array)": "np.asarray(array.to_device(strict.Device('CPU_DEVICE')))",
    }.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source)
    site = pip_install(tmp_path / "site", tmp_path / "ferrule-acme")
    done = run_ferrule(site, "conformance", "--device", "acme", "--profile", "small")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", [*FAMILIES, "stored as bfloat16", "stored as float16"])
def test_each_family_generates_as_in_transformers(open_on_both, tmp_path, case):
    family, overrides = CASES[case]
    model = save_tiny_model(tmp_path, family, **overrides)
    prompts, reference = random_prompts(150, 1, 17), Reference(model)
    for engine in open_on_both(model):
        generations = generate(engine, prompts, greedy(8, logprobs=3, prompt_logprobs=3))
        assert max(map(reference.largest_error, prompts, generations)) < 2e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", EMBEDDERS)
def test_each_family_embeds_as_in_sentence_transformers(open_on_both, tmp_path, name):
    family, mode, more = EMBEDDERS[name]
    model, prompts = save_embedder(tmp_path, family, mode, *more()), random_prompts(30, 1, 17)
    expected = embedded(model, prompts)
    for engine in open_on_both(model):
        torch.testing.assert_close(pool(engine, prompts), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_each_family_reranks_as_in_transformers(open_on_both, tmp_path, family):
    head = "ForSequenceClassification"
    model = save_tiny_model(tmp_path, family, head=head, num_labels=1, **SHORT)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    prompts = random_prompts(30, 9, 2)
    expected = torch.cat([reference(torch.tensor([prompt])).logits for prompt in prompts])
    for engine in open_on_both(model):
        torch.testing.assert_close(pool(engine, prompts), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.extended
def test_the_torch_backend_serves(installed, tiny_llama, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed))
    with run_server(tiny_llama, "--device", "acme-npu2") as server:
        reply = server.client.completions.create(
            model=str(tiny_llama), prompt="Hello", max_tokens=5, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 5
        assert "acme-npu2 (attention)" in server.log


@pytest.mark.slow
@pytest.mark.extended
def test_the_numpy_backend_serves_smollm2_with_no_torch_and_no_warning(installed, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    prompt = tokenizer("A ferrule is a ring of metal that keeps the end of a handle").input_ids
    with run_server(SMOLLM2, "--device", DEVICES["numpy"]) as server:
        create, request = server.client.completions.create, {"model": SMOLLM2, "prompt": prompt}
        (choice,) = create(**request, max_tokens=16, temperature=0, logprobs=0).choices
        # These settings put infinities through the sampler.
        extreme = {"top_k": 9, "min_tokens": 4}
        assert create(**request, max_tokens=4, temperature=1e-4, extra_body=extreme).choices
        libraries = " ".join(mapping.path for mapping in server.engine_process.memory_maps())
        assert "float32 weights" in server.log  # the checkpoint is in bfloat16
        assert "Warning" not in server.log
    assert "_multiarray_umath" in libraries
    assert "libtorch" not in libraries

    output = [tokenizer(token).input_ids[0] for token in choice.logprobs.tokens]
    expected = Reference(SMOLLM2).logprobs(prompt + output[:-1])[-16:].max(1)
    assert output == expected.indices.tolist()
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected.values, atol=1e-3)
