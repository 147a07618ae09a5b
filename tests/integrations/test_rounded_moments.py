"""`Rule.for_moments()` under each training stack: it finds the moments, and rounds nothing else."""

import warnings

import accelerate
import pytest
import torch

import tensorstore_ckpt as tc
from tensorstore_ckpt.format.tree import leaves

OPTIONS = {"rules": tc.Rule.for_moments(mantissa_bits=3), "background": True}


@pytest.fixture(autouse=True)
def _afresh():
    """Only our own warnings fail a test, and accelerate's global state does not outlive it."""
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", tc.CheckpointWarning)
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def check(tsckpt, source, model, optimizer):
    """The newest step has the model's very weights, and the optimizer's moments rounded."""
    saved = list(leaves(tc.load(source)))
    for name, weight in model.state_dict().items():
        assert torch.equal(next(leaf for keys, leaf in saved if keys[-1] == name), weight)
    for key in ("exp_avg", "exp_avg_sq"):
        found = {keys[-2]: leaf for keys, leaf in saved if keys[-1] == key}
        for number, state in optimizer.state_dict()["state"].items():
            fractions, exponents = torch.frexp(state[key])
            assert torch.equal(found[number], torch.ldexp((fractions.double() * 16).round() / 16, exponents).float())
    assert f"3 bits of mantissa ({2 * len(list(model.parameters()))} tensors)" in tsckpt("info", source)


def test_the_trainer(tmp_path, tsckpt):
    import transformers

    from tensorstore_ckpt.integrations.transformers import TensorstoreTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 4))]
    for steps in (2, 4):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
        quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(str(tmp_path), max_steps=steps, save_steps=1, **quiet)
        trainer = TensorstoreTrainer(model, arguments, train_dataset=rows, checkpoint_options=OPTIONS)
        trainer.train(resume_from_checkpoint=steps == 4)
        check(tsckpt, tmp_path, model, trainer.optimizer)


def test_accelerate(tmp_path, tsckpt):
    from tensorstore_ckpt.integrations.accelerate import TensorstoreAccelerator

    project = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator = TensorstoreAccelerator(cpu=True, project_config=project, checkpoint_options=OPTIONS)
    model = torch.nn.Linear(8, 8)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.save_state()
    for _ in range(2):
        accelerator.load_state()
        accelerator.backward(model(torch.randn(4, 8)).square().mean())
        optimizer.step()
        accelerator.save_state()
    accelerator.end_training()
    check(tsckpt, tmp_path / "checkpoints", model, optimizer)


def test_lightning(tmp_path, tsckpt):
    import lightning

    from tensorstore_ckpt.integrations.lightning import TensorstoreCallback

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 8)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [TensorstoreCallback(**OPTIONS)]
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, default_root_dir=tmp_path, **quiet)
    trainer.fit(model := Regression(), torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=4))
    check(tsckpt, trainer.checkpoint_callback.best_model_path, model, trainer.optimizers[0])
