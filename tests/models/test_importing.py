import copy
import dataclasses
import http.server
import json
import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxcnn
from jaxcnn import JaxcnnError, models, nn
from jaxcnn.data import Preprocessing, Task
from jaxcnn.models.exchange import from_timm, to_timm
from tests.models import sources

CASES = sources.recorded()


def edited(folder, name="resnet50", tensors=None, **config):
    case = copy.deepcopy(CASES[name])
    case["files"]["config.json"].update(config)
    return sources.write(folder, case, tensors)


def tensors_of(name="resnet50", classes=5):
    shapes = CASES[name]["shapes"].items()
    return {k: sources.tensor(k, [classes, *s[1:]] if k.startswith("fc.") else s) for k, s in shapes}


LONGER = "tf_mobilenetv3_small_minimal_100", "mobilenetv4_conv_small_050", "regnety_002", "ecaresnet26t"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (n in LONGER)) for n in CASES]
)
def test_logits_equal_the_sources(name, tmp_path, monkeypatch):
    """One side is even and one odd, so "same" padding at stride 2 would shift the result."""
    small_vgg = dataclasses.replace(from_timm.ARCHITECTURES["vgg11"], options=sources.SMALL_VGG)
    monkeypatch.setitem(from_timm.ARCHITECTURES, "vgg11", small_vgg)
    trained = jaxcnn.pretrained(sources.write(tmp_path, CASES[name]))
    x = sources.images(trained.preprocessing.shape[-1])
    logits, _ = jax.jit(trained.model.apply)(trained.params, trained.state, x)
    expected = np.array(CASES[name]["logits"])
    assert np.abs(expected[0] - expected[1]).max() > 0.02 * np.abs(expected).max()  # the input matters
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    assert trained.classes == ("0", "1", "2", "3", "4")


def test_pytorchs_momentum_of_a_tenth_is_a_decay_of_nine_tenths(tmp_path):
    assert jaxcnn.pretrained(edited(tmp_path)).model["stem"]["norm"] == nn.BatchNorm(decay=0.9)
    arguments = CASES["mobilenetv2_050"]["files"]["config.json"]["model_args"] | {"bn_momentum": 0.01}
    trained = jaxcnn.pretrained(edited(tmp_path, "mobilenetv2_050", model_args=arguments))
    assert trained.model["stage2"]["block0"]["norm1"] == nn.BatchNorm(decay=0.99)


def test_preprocessing_is_the_sources(tmp_path):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    expected = Preprocessing((224, 224, 3), mean, std, crop_pct=0.95, interpolation="bicubic")
    assert jaxcnn.pretrained(edited(tmp_path)).preprocessing == expected
    expected = Preprocessing((32, 32, 3), (0.5,) * 3, (0.5,) * 3, crop_pct=0.875, interpolation="bicubic")
    expected = dataclasses.replace(expected, crop_rounding="floor")
    assert jaxcnn.pretrained(edited(tmp_path, "transformers_basic")).preprocessing == expected


def test_each_source_has_its_own_centre_crop(tmp_path):
    ramp = np.broadcast_to(np.arange(63, dtype=np.uint8)[:, None], (36, 63, 3))  # its margin is 15.5
    theirs = jaxcnn.pretrained(edited(tmp_path, "transformers_basic")).preprocessing
    assert theirs.prepare(ramp)[0, 0, 0, 0] == 15
    stored = {name: value for name, value in theirs.to_dict().items() if name != "crop_rounding"}
    assert Preprocessing.from_dict(stored).prepare(ramp)[0, 0, 0, 0] == 16  # as timm, and as it was saved


def test_a_multi_label_checkpoint_keeps_its_task(tmp_path):
    folder = edited(tmp_path, "transformers_basic", problem_type="multi_label_classification")
    assert jaxcnn.pretrained(folder).task == Task("multilabel", list("01234"))


def test_channels_come_from_the_weights_where_an_old_config_is_stale(tmp_path):
    stale = {"input_size": [3, 64, 64], "first_conv": "conv1"}
    arguments = {key: sources.TIMM["resnet18"][key] for key in ("layers", "channels")}
    folder = edited(tmp_path, "resnet18", pretrained_cfg=stale, model_args=arguments)
    assert jaxcnn.pretrained(folder).preprocessing.shape == (64, 64, 1)


@pytest.mark.parametrize(
    ("config", "classes"),
    [
        ({"label_names": list("vwxyz")}, tuple("vwxyz")),
        ({"label_names": {"4": "z", "0": "v"}}, tuple("v123z")),
        ({"label_names": list("vwxyz"), "label_descriptions": {"w": "wolf"}}, ("v", "wolf", "x", "y", "z")),
    ],
)
def test_a_fine_tunes_own_labels(config, classes, tmp_path):
    assert jaxcnn.pretrained(edited(tmp_path, **config)).classes == classes


def test_two_classes_with_one_name_stay_two(tmp_path):
    labels = {"3": "crane", "0": "crane", "1": "x", "2": "y", "4": "z"}
    jaxcnn.pretrained(edited(tmp_path, "transformers_basic", id2label=labels)).save(tmp_path / "ours")
    assert jaxcnn.load(tmp_path / "ours").classes == ("crane", "x", "y", "crane", "z")


def test_imagenets_names_where_the_source_lists_none(tmp_path):
    classes = jaxcnn.pretrained(edited(tmp_path, tensors=tensors_of(classes=1000), num_classes=1000)).classes
    assert len(classes) == 1000
    assert (classes[0], classes[134], classes[517]) == ("tench, Tinca tinca", "crane", "crane")


def test_one_output_is_a_score_and_no_outputs_are_features(tmp_path):
    assert jaxcnn.pretrained(edited(tmp_path, tensors=tensors_of(classes=1), num_classes=1)).classes is None
    tensors = {name: tensor for name, tensor in tensors_of().items() if not name.startswith("fc.")}
    features = jaxcnn.pretrained(edited(tmp_path, tensors=tensors, num_classes=0))
    assert features.with_head(["a", "b"]).params["head"]["kernel"].shape == (32, 2)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_becomes_float32(dtype, tmp_path):
    tensors = {name: tensor.astype(dtype) for name, tensor in tensors_of().items()}
    kernel = jaxcnn.pretrained(edited(tmp_path, tensors=tensors)).params["head"]["kernel"]
    np.testing.assert_array_equal(np.asarray(kernel), tensors["fc.weight"].T.astype(np.float32), strict=True)


def test_weights_of_another_architecture_are_listed(tmp_path):
    tensors = tensors_of(classes=7)
    tensors["layer1.0.se.weight"] = tensors.pop("conv1.weight")
    with pytest.raises(JaxcnnError) as caught:
        jaxcnn.pretrained(edited(tmp_path, tensors=tensors))
    assert "missing (1): params/stem/conv/kernel" in str(caught.value)
    assert "extra (1): layer1.0.se.weight" in str(caught.value)
    assert "misshapen (2): params/head/bias is (7,), not (5,)" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("resnet50", {"architecture": "vit_base_patch16_224"}, "'vit_base_patch16_224'.*jaxcnn models"),
        ("resnet50", {"architecture": "mobilenetv4_hybrid_large"}, "hybrid_large has attention blocks"),
        ("resnet50", {"architecture": "efficientnet_b1_pruned"}, "efficientnet_b1_pruned is pruned"),
        ("resnet50", {"global_pool": "max", "model_args": {}}, "global_pool='max'"),
        ("resnet50", {"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ("resnet50", {"label_names": ["a", "b"]}, "2 labels"),
        ("resnet50", {"pretrained_cfg": 3}, "config.json is damaged"),
        ("transformers_basic", {"model_type": "vit"}, "Choose from: resnet"),
        ("transformers_basic", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("transformers_bottleneck", {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
    ],
)
def test_a_model_that_would_differ_is_refused(name, config, message, tmp_path):
    with pytest.raises(JaxcnnError, match=message):
        jaxcnn.pretrained(edited(tmp_path, name, **config))


def test_a_size_or_the_checkpoints_test_size(tmp_path):
    folder = edited(tmp_path)
    for size, expected in {None: (224, 224, 0.95), "test": (288, 288, 1.0), (40, 56): (40, 56, 0.95)}.items():
        steps = jaxcnn.pretrained(folder, size=size).preprocessing
        assert (*steps.shape[:2], steps.crop_pct) == expected
    assert jaxcnn.pretrained(edited(tmp_path, "transformers_basic"), size="test").preprocessing.shape[0] == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"size": size}, "size=.* must be a side") for size in ("large", 0, 1.5, (3, 4, 5))],
        ({"channels": 0}, "channels=0"),
        ({"revision": "main"}, "has no revisions"),
    ],
)
def test_bad_options_are_named(options, message, tmp_path):
    with pytest.raises(JaxcnnError, match=message):
        jaxcnn.pretrained(tmp_path, **options)


def test_the_stem_is_adapted_to_other_channels(tmp_path):
    folder = edited(tmp_path)
    red, green, blue = tensors_of()["conv1.weight"].transpose(1, 2, 3, 0)
    for expected in ([red + green + blue], 0.6 * np.array([red, green, blue, red, green])):
        trained = jaxcnn.pretrained(folder, channels=len(expected))
        np.testing.assert_allclose(trained.params["stem"]["conv"]["kernel"], np.stack(expected, 2), atol=1e-6)
        assert trained.preprocessing.shape == (224, 224, len(expected))
        assert trained.preprocessing.mean == pytest.approx((0.449,))


def test_a_saved_fine_tune_goes_back_to_timms_names_and_shapes(tmp_path):
    case = CASES["mobilenetv3_small_050"]
    task = Task("multilabel", list("vwxyz"))
    trained = jaxcnn.pretrained(sources.write(tmp_path / "source", case), size=(40, 56))
    dataclasses.replace(trained, task=task).save(tmp_path / "ours")
    to_timm.write(jaxcnn.load(tmp_path / "ours"), tmp_path / "theirs")
    written = safetensors.numpy.load_file(tmp_path / "theirs" / "model.safetensors")
    assert written.keys() == case["shapes"].keys()
    for name, shape in case["shapes"].items():
        np.testing.assert_array_equal(written[name], sources.tensor(name, shape), strict=True)
    again = jaxcnn.pretrained(tmp_path / "theirs")
    assert (again.model, again.task, again.preprocessing) == (trained.model, task, trained.preprocessing)


def test_a_model_that_timm_lacks_is_not_written(tmp_path, classifier):
    for trained in (classifier, jaxcnn.pretrained(edited(tmp_path))):  # the second has other depths
        with pytest.raises(JaxcnnError, match="timm has no architecture"):
            to_timm.write(trained, tmp_path / "theirs")
    assert not (tmp_path / "theirs").exists()


def test_pickled_weights_are_not_read(tmp_path):
    (edited(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(JaxcnnError, match=r"no model\.safetensors.*never read"):
        jaxcnn.pretrained(tmp_path)


def test_open_model_takes_each_kind_of_folder(tmp_path, classifier):
    classifier.save(tmp_path / "run" / "model")
    assert models.open_model(tmp_path / "run" / "model").model == classifier.model
    assert models.open_model(tmp_path / "run").model == classifier.model
    assert len(models.open_model(edited(tmp_path / "timm")).classes) == 5
    with pytest.raises(JaxcnnError, match="not a saved model"):
        models.open_model(tmp_path)
    for source in ("resnet18", str(tmp_path / "absent")):
        with pytest.raises(JaxcnnError, match="neither a folder nor a hub id"):
            models.open_model(source)


def test_the_hub_then_no_network(tmp_path):
    folder = edited(tmp_path / "served")

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if (tmp_path / "unplugged").exists():
                return b""  # hang up
            known = self.path.startswith("/me/net/resolve/")
            fault = "RevisionNotFound" if known else "RepoNotFound"
            known = known and self.path.split("/")[4] in ("main", "v2")
            content = (folder / self.path.rpartition("/")[2]).read_bytes() if known else b""
            self.send_response(200 if known else 404)
            self.send_header("X-Repo-Commit" if known else "X-Error-Code", "a" * 40 if known else fault)
            self.send_header("ETag", f'"{len(content)}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    script = """
import json, pathlib, time, jaxcnn
time.sleep = lambda seconds: None  # the client's pauses between tries
def attempt(source, **options):
    try:
        return len(jaxcnn.pretrained(source, **options).classes)
    except jaxcnn.JaxcnnError as error:
        return str(error)
online = [attempt("me/net"), attempt("me/typo"), attempt("me/net@v2"), attempt("me/net", revision="v3")]
pathlib.Path("unplugged").touch()
print(json.dumps([*online, attempt("me/net"), attempt("me/other")]))
"""
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        try:
            done = subprocess.run([sys.executable, "-c", script], env=env, cwd=tmp_path, capture_output=True)
        finally:
            server.shutdown()
    assert done.returncode == 0, done.stderr.decode()
    downloaded, typo, tagged, untagged, cached, uncached = json.loads(done.stdout)
    assert downloaded == tagged == cached == 5
    assert "has no revision 'v3'" in untagged
    assert "Check the spelling" in typo
    assert "not in the cache, and the hub cannot be reached" in uncached
