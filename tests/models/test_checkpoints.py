"""Users' own checkpoints, and models on a Hub that the tests serve themselves."""

import copy
import hashlib
import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers as hf

from tests.models.test_pretrained import IMAGE, TINY, VIT, assert_close, pixels, saved, vit
from univ_ray.errors import InputError
from univ_ray.models import hub
from univ_ray.models.checkpoints import pin
from univ_ray.models.names import NamedNetwork, identify
from univ_ray.models.network import Network
from univ_ray.models.text import embed_texts
from univ_ray.storage import Location

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def save_classifier(folder, **options):
    model = hf.ViTForImageClassification(hf.ViTConfig(**VIT)).eval()
    saved(folder, model, **options)
    saved(folder, vit()[1])
    return model


def class_token(model):
    return model.vit(**vit()[1](IMAGE, return_tensors="pt")).last_hidden_state[:, 0]


def assert_features(name, expected):
    """Check the model as it loads, and again after it was saved as one of ours."""
    named = NamedNetwork(name)
    network = named.load()
    assert named.spec().model_dump_json() == network.spec.model_dump_json()
    assert all(weight.requires_grad for weight in network.parameters())
    Path("ours").mkdir(exist_ok=True)
    network.save(Location.of("ours"))
    for each in (network, Network.load(Location.of("ours"))):
        assert_close(each(pixels(each)), expected)


def assert_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        NamedNetwork(name).identity()
        NamedNetwork(name).load()


def pickle_weights(folder):
    Path(folder, "model.safetensors").unlink()
    Path(folder, "pytorch_model.bin").write_bytes(b"never opened")


@pytest.mark.parametrize("name", ["tuned", "./tuned", "tuned/", "tuned@32"])
def test_a_sharded_folder_loads_however_it_is_named(name):
    assert_features(name, class_token(save_classifier("tuned", max_shard_size="5KB")))


def test_a_folder_that_is_named_like_a_download_must_be_told_from_it():
    save_classifier("resnet18")
    assert_refused("resnet18", r"Write \./resnet18 or timm/resnet18")


def save_adapter(folder, model, base, config=None):
    config = config or peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], modules_to_save=["classifier", "layernorm"]
    )
    adapted = peft.get_peft_model(model, copy.deepcopy(config))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight += 0.3 * torch.randn_like(weight)
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.merge_and_unload().eval()


@pytest.mark.parametrize("base", ["tuned", "original"])
@pytest.mark.parametrize(
    "config",
    [
        None,
        peft.LoraConfig(target_modules=r"vit\..*\.fc1", use_dora=True, bias="all"),
        peft.LoraConfig(target_modules="all-linear", use_rslora=True, alpha_pattern={"fc2": 32}),
        peft.IA3Config(target_modules=["v_proj", "fc2"], feedforward_modules=["fc2"]),
    ],
)
def test_an_adapter_is_merged_as_by_peft(base, config):
    model = save_classifier(base)
    before = class_token(model)
    expected = class_token(save_adapter("tuned", model, base, config))
    assert (expected - before).norm() > 0.05 * before.norm()
    assert_features("./tuned", expected)


def test_an_adapter_with_the_layer_names_of_transformers_4_and_its_own_classes():
    model = hf.ViTForImageClassification.from_pretrained(saved("original", *vit()), num_labels=7)
    expected = class_token(save_adapter("tuned", model, "original"))
    file = "tuned/adapter_model.safetensors"
    tensors = {
        re.sub(r"layers\.0\.attention", "encoder.layer.0.attention.attention", key)
        .replace("q_proj", "query")
        .replace("v_proj", "value"): tensor.clone()
        for key, tensor in safetensors.torch.load_file(file).items()
    }
    safetensors.torch.save_file(tensors, file)
    settings = Path("tuned/adapter_config.json")
    settings.write_text(settings.read_text().replace("q_proj", "query").replace("v_proj", "value"))
    assert_features("./tuned", expected)


def test_an_adapter_is_keyed_by_its_base_too_and_refused_with_a_wrong_one():
    deeper = hf.ViTForImageClassification(hf.ViTConfig(**VIT | {"num_hidden_layers": 2}))
    save_adapter("tuned", deeper, "./original")
    assert_refused("./tuned", r"adapter's base model is missing.*\./original")
    save_classifier("original")
    identity = identify("./tuned")
    save_classifier("original")
    assert identify("./tuned") != identity
    assert_refused("./tuned", "no place for the adapter's")
    Path("tuned/adapter_model.safetensors").rename("tuned/adapter_model.bin")
    assert_refused("./tuned", "only.*adapter_model.bin.*Pickled")


def timm_features(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model.forward_head(model.forward_features(transform(IMAGE)[None]), pre_logits=True)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [("test_resnet", {}), ("test_vit", {"img_size": 64, "depth": 1, "global_pool": "avg"})],
)
def test_a_folder_that_timm_saved_gives_timms_features(architecture, arguments):
    model = timm.create_model(architecture, num_classes=3, **arguments).eval()
    timm.models.save_for_hf(model, "tuned", safe_serialization="both")
    assert_features("tuned", timm_features(timm.create_model("local-dir:tuned", True).eval()))
    assert NamedNetwork("tuned@96").load().spec.view.size == 96
    tensors = dict(list(model.state_dict().items())[1:])
    safetensors.torch.save_file(tensors, "tuned/model.safetensors")
    assert_refused("tuned", "Missing key")
    pickle_weights("tuned")
    assert_refused("tuned", "only.*pytorch_model.bin.*Pickled")


def test_a_timm_model_that_transformers_saved_gives_timms_features():
    settings = timm.create_model("test_resnet").pretrained_cfg
    config = hf.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=settings, num_labels=3)
    wrapper = hf.TimmWrapperForImageClassification(config)
    assert_features(saved("tuned", wrapper), timm_features(wrapper.timm_model.eval()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (pickle_weights, "no model.safetensors, only.*pytorch_model.bin.*Pickled"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json.*architecture"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is damaged"),
        (lambda folder: (folder / "config.json").write_text("{}"), "names no architecture"),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs."),
            "git lfs pull",
        ),
        (
            lambda folder: (folder / "config.json").write_text(
                json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}})
            ),
            "own code",
        ),
    ],
)
def test_a_faulty_folder_is_refused_with_its_cause(damage, cause):
    save_classifier("tuned")
    damage(Path("tuned"))
    assert_refused("./tuned", cause)


def test_a_missing_shard_is_named():
    save_classifier("tuned", max_shard_size="5KB")
    (shard := max(Path("tuned").glob("*.safetensors"))).unlink()
    assert_refused("./tuned", f"it has no {shard.name}")


def test_a_trainers_output_is_its_final_model_or_else_a_choice():
    save_classifier("run/checkpoint-90")
    model = save_classifier("run/checkpoint-100")
    assert_refused("run", "Choose from.*run/checkpoint-100.*run/checkpoint-90")
    assert_features("run/checkpoint-100", class_token(model))
    assert_features("run", class_token(save_classifier("run")))
    assert_refused("run/model.safetensors", "Give the model's folder")
    assert_refused("ours@64", "keeps its input size")


@pytest.mark.parametrize("name", ["a.pth", "./a.pt", "b/a.ckpt", "a.safetensors", "a.onnx@64"])
def test_a_file_of_weights_is_refused_unopened(name):
    Path("b").mkdir()
    Path(name.removesuffix("@64")).write_bytes(b"never opened")
    assert_refused(name, "architecture")


def save_encoder(folder):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "bird"]
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)})
    return saved(folder, hf.BertModel(hf.BertConfig(**TINY, vocab_size=7)), tokenizer)


def test_a_text_encoder_is_keyed_by_its_content_and_must_be_whole():
    identity = identify(save_encoder("./encoder"))
    shutil.copytree("encoder", "copy", copy_function=shutil.copy)
    assert identify("./copy") == identity != identify(save_encoder("./encoder"))
    config = Path("encoder/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match="would be random"):
        embed_texts(["red"], "./encoder")
    Path("copy/tokenizer.json").unlink()
    with pytest.raises(InputError, match="no tokenizer"):
        embed_texts(["red"], "./copy")


class FakeHub(BaseHTTPRequestHandler):
    """Serves the folder COMMIT of the working directory as that commit of any repository."""

    def do_GET(self):
        self.server.requests.append(self.path)
        named = re.search("[0-9a-f]{40}", self.path)
        commit = named[0] if named else self.server.main
        if self.path.startswith("/api/"):
            files = [{"rfilename": file.name} for file in Path(commit).iterdir()]
            body = json.dumps({"id": "x/y", "sha": commit, "siblings": files}).encode()
        else:
            body = Path(commit, self.path.rpartition("/")[2]).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), FakeHub)
    server.main, server.requests = FIRST, []
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "true")  # even if the code is wrong
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    start_a_new_job()
    yield server
    server.shutdown()
    server.server_close()
    start_a_new_job()


def start_a_new_job():
    hub._ask_hub.cache_clear()


def save_vit_commit(commit):
    return class_token(save_classifier(commit))


def save_timm_commit(commit):
    model = timm.create_model("test_resnet.r160_in1k").eval()
    timm.models.save_for_hf(model, commit, safe_serialization=True)
    return timm_features(model)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("someone/vit", save_vit_commit),
        ("test_resnet", save_timm_commit),
        ("someone/resnet", save_timm_commit),
    ],
)
def test_a_hub_model_is_keyed_recorded_and_loaded_by_one_commit(name, save, fake_hub, monkeypatch):
    first, second = save(FIRST), save(SECOND)
    assert NamedNetwork(name).identity()["commit"] == FIRST
    fake_hub.main = SECOND  # a push while the job runs
    assert_features(name, first)
    assert json.loads(Path("ours/model.json").read_text())["networks"][0]["commit"] == FIRST
    assert "snapshots" not in Path("ours/model.json").read_text()

    start_a_new_job()
    identity = NamedNetwork(name).identity()
    assert identity["commit"] == SECOND
    assert_features(name, second)
    if "/" in name:
        assert_features(f"{name}@{FIRST}", first)

    start_a_new_job()
    fake_hub.shutdown()
    fake_hub.server_close()
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("It waits to retry."))
    assert NamedNetwork(name).identity() == identity
    assert_features(name, second)


@pytest.mark.parametrize("name", ["someone/vit", "test_resnet", "someone/encoder"])
def test_a_hub_model_without_safetensors_is_refused_from_its_list_of_files(name, fake_hub):
    save_classifier(FIRST)
    pickle_weights(FIRST)
    with pytest.raises(InputError, match=r"no model\.safetensors.*Pickled"):
        embed_texts(["red"], name) if "encoder" in name else NamedNetwork(name).load()
    assert all(re.search(r"/api/models/\w+/[\w.]+$|config.json$", r) for r in fake_hub.requests)


def test_a_large_download_is_announced_once_and_shows_progress(fake_hub, monkeypatch, capsys):
    save_vit_commit(FIRST)
    monkeypatch.setattr(hub, "_ANNOUNCED_BYTES", 10_000)  # above the settings, below the weights
    for is_first in (True, False):
        capsys.readouterr()
        hub.find_snapshot("someone/vit").download("config.json")
        hub.find_snapshot("someone/vit").download("model.safetensors")
        printed = capsys.readouterr().err
        assert (printed.count("MB of someone/vit"), "100%" in printed) == (is_first, is_first)


def test_a_pinned_text_encoder_outlasts_a_push(fake_hub):
    expected = embed_texts(["red bird"], save_encoder(FIRST))
    save_encoder(SECOND)
    pinned = pin("someone/encoder")
    assert identify(pinned)["commit"] == FIRST
    fake_hub.main = SECOND
    start_a_new_job()
    assert embed_texts(["red bird"], pinned) == pytest.approx(expected)
    assert embed_texts(["red bird"], "someone/encoder") != pytest.approx(expected)


def test_a_known_name_is_keyed_without_importing_torch():
    identify("resnet18")
    code = (
        "import sys; from univ_ray.models.names import identify; identify('resnet18');"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
