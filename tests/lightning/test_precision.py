"""The levels of mixed precision on one device, against loops written with torch alone."""

import pytest
import torch

from ge_builder.error import InvalidValueError
from tests.lightning.training import loader, model_of, network, trainer_of, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|val_dataloader|is deprecated|historical reasons)")


def by_hand(level, scale, clip=None, factor=1):
    """Autocast casts float32 weights as "O2" stores them, so both levels have these numbers."""
    net = network()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for x, y in [*loader(), *loader()]:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=level != "O0"):
            loss = torch.nn.functional.cross_entropy(net(x), y)
        scaler.scale(loss * factor).backward()
        scaler.unscale_(optimizer)
        if clip:
            torch.nn.utils.clip_grad_norm_(net.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
    return weights(net), scaler.get_scale()


@pytest.mark.parametrize(
    ("level", "scale", "dtypes"),
    [
        ("O0", None, [torch.float32, torch.float32, torch.float32]),
        ("O1", 64.0, [torch.float32, torch.float32, torch.float16]),
        ("O2", None, [torch.float16, torch.float32, torch.float16]),
    ],
)
def test_a_level_trains_as_a_loop_with_torchs_own_scaler(adaptor, package, level, scale, dtypes):
    def watch(model, logits, loss):
        assert [model.net[0].weight.dtype, model.net[1].weight.dtype, logits.dtype] == dtypes
        return loss

    plugin, model = adaptor.NpuMixedPrecisionPlugin(level, scale), model_of(package, watch)
    trainer = trainer_of(package, accelerator="npu", plugins=plugin, gradient_clip_val=0.5)
    trainer.fit(model, loader())
    expected, last_scale = by_hand(level, scale or 2.0**16, clip=0.5)
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=1e-6)
    trainer.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt").get("NpuMixedPrecisionPlugin", {"scale": last_scale})["scale"] == last_scale


def test_a_checkpoint_of_o2_holds_the_float32_weights_and_the_scale(adaptor, package):
    def fit(epochs, **options):
        model = model_of(package, lambda model, logits, loss: 8 * loss)
        saver = package.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        plugin = adaptor.NpuMixedPrecisionPlugin("O2")
        trainer = trainer_of(package, accelerator="npu", plugins=plugin, max_epochs=epochs, callbacks=[saver])
        trainer.fit(model, loader(), **options)
        return weights(model), plugin.scaler.get_scale()

    assert fit(1)[1] < 2**16
    torch.testing.assert_close(fit(2, ckpt_path="epoch=0.ckpt"), by_hand("O2", 2.0**16, factor=8), rtol=0, atol=1e-6)


def test_a_fixed_scale_skips_an_overflow_and_stays(adaptor, package):
    model, plugin = model_of(package), adaptor.NpuMixedPrecisionPlugin("O1", 2.0**40)
    trainer_of(package, accelerator="npu", plugins=plugin, max_steps=2).fit(model, loader())
    torch.testing.assert_close(weights(model), weights(network()), rtol=0, atol=0)
    assert plugin.scaler.get_scale() == 2**40


def test_manual_optimisation_at_o2(adaptor, package):
    def step(model, logits, loss):
        optimizer = model.optimizers()
        model.manual_backward(loss * 3, retain_graph=True)
        optimizer.zero_grad()
        model.manual_backward(loss)
        model.clip_gradients(optimizer, 0.5)
        optimizer.step()

    model = model_of(package, step)
    model.automatic_optimization = False
    trainer_of(package, accelerator="npu", plugins=adaptor.NpuMixedPrecisionPlugin("O2", "64")).fit(model, loader())
    torch.testing.assert_close(weights(model), by_hand("O2", 64.0, clip=0.5)[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("precision", "dtype"), [(16, torch.float16), ("bf16-mixed", torch.bfloat16)])
def test_lightnings_own_argument_autocasts_on_this_device(package, precision, dtype):
    seen = set()
    model = model_of(package, lambda model, logits, loss: seen.add(logits.dtype) or loss)
    trainer_of(package, accelerator="npu", precision=precision, max_steps=1).fit(model, loader())
    assert seen == {dtype}


@pytest.mark.parametrize("arguments", [["O3"], ["01"], ["O1", 0], ["O1", float("nan")], ["O1", "big"], ["O1", True]])
def test_bad_levels_and_scales_are_refused(adaptor, arguments):
    with pytest.raises(InvalidValueError, match=f"is {arguments[-1]!r}; "):
        adaptor.NpuMixedPrecisionPlugin(*arguments)
