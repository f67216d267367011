"""Unmodified models of Transformers train to one digest, whatever computes them."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

from mesh.torch import exact
from tests.support.daemons import environment
from tests.support.emulator import emulated
from tests.support.jobs import ROOT

pytest.importorskip("transformers")
from tests.pytorch.exact.families import FAMILIES, FIXED16, batch_of, build, digests, train

DIGESTS = json.loads((ROOT / "tests/pytorch/exact/digests.json").read_text())
# In this release, the library's own code for four families is another.
OLDER = DIGESTS.pop("Transformers 5.17.0")
DIGESTS |= OLDER if version("transformers") == "5.17.0" else {}
OLDEST = {"ATEN_CPU_CAPABILITY": "default", "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_its_digest_with_1_and_2_threads(name, device, threads):
    for count in (1, 2):
        threads(count)
        assert train(FAMILIES[name], device)[0] == DIGESTS[name]


@pytest.mark.parametrize("name", FIXED16)
def test_a_family_has_its_digest_in_fixed16_and_follows_float32(name, device):
    digest, losses = train(FAMILIES[name], device, precision="fixed16")
    assert digest == DIGESTS[f"fixed16 {name}"] != DIGESTS[name]
    # Attention's dropout draws otherwise in fixed16.
    assert losses == pytest.approx(train(FAMILIES[name], device)[1], rel=0.05)


@pytest.mark.slow
@pytest.mark.needs("cuda")
@pytest.mark.timeout(1800)
def test_the_cuda_source_gives_the_same_digests():
    with emulated():
        assert digests() == DIGESTS


@pytest.mark.slow
def test_the_oldest_instructions_give_the_same_digests():
    command = sys.executable, "-m", "tests.pytorch.exact.families", "cpu", "2"
    assert json.loads(subprocess.check_output(command, cwd=ROOT, env=environment(**OLDEST))) == DIGESTS


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_pretrained_distilgpt2_has_one_digest_on_any_cpu_and_follows_plain_pytorch():
    def tune(mode, threads, **variables):
        command = sys.executable, "-m", "tests.pytorch.exact.pretrained", mode, str(threads)
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment(**variables)))

    ours = tune("exact", 2)
    assert ours == tune("exact", 1, **OLDEST) and ours["digest"] == "b4cb35c2452340f1"
    assert ours["losses"] == pytest.approx(tune("plain", 2)["losses"], rel=1e-4)
    assert ours["losses"][-1] < 0.8 * ours["losses"][0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_the_loss_and_gradients_of_plain_pytorch(name, device):
    model, batch = build(FAMILIES[name]).eval().to(device), batch_of(FAMILIES[name][2])
    with exact():
        (loss := model(**{key: value.to(device) for key, value in batch.items()}).loss).backward()
    ours = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).cpu()
    model.zero_grad()
    # These do not work in float64.
    wide = torch.float32 if name in ("Mixtral", "Mamba", "Gemma 2") else torch.float64
    batch = {key: value.to(wide) if value.is_floating_point() else value for key, value in batch.items()}
    (expected := model.to("cpu", wide)(**batch).loss).backward()
    theirs = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    assert loss.item() == pytest.approx(expected.item(), rel=2e-6)
    assert (ours - theirs).norm() < 2e-5 * theirs.norm()


@pytest.mark.parametrize("name", ["GPT-2", "BERT", "Llama", "ViT", "ResNet", "Mixtral", "ConvNeXt"])
@pytest.mark.parametrize("precision", ["fp32", "fixed16"])
def test_an_examples_output_depends_on_neither_its_batch_nor_its_padding(name, precision, device):
    with exact(seed=2, precision=precision), torch.inference_mode():
        model, batch = build(FAMILIES[name]).eval().to(device), batch_of(FAMILIES[name][2].split()[0])
        together = model(**{key: value.to(device) for key, value in batch.items()}).logits
        for row, logits in enumerate(together):
            length = int(batch["attention_mask"][row].sum()) if "input_ids" in batch else None
            alone = model(next(iter(batch.values()))[row : row + 1, :length].to(device)).logits[0]
            assert alone.equal(logits[: len(alone)])
