"""Integration with real trainers, including bit-exact resumption from their checkpoints."""

import pytest
import torch

from mimuon.adapters.huggingface import for_trainer, optimizer_for
from mimuon.adapters.torch import MiMuon

from ...forced_fallback import FORCE_FALLBACK_OPTIONS, force_norm_growth
from .small_model import (
    Net,
    assert_bitwise_equal,
    compute_loss,
    get_routes_by_name,
    make_batch,
    make_lightning_module,
    train,
)

pytestmark = pytest.mark.slow

OPTIONS = FORCE_FALLBACK_OPTIONS | {"check_every": 2, "fallback_rate": 0.5}


@pytest.fixture(autouse=True)
def enable_norm_growth():
    with force_norm_growth():
        yield


@pytest.mark.parametrize("optimizer_source", ["factory", "instance", "class"])
def test_hugging_face_trainer_resumes_bit_exactly(tmp_path, optimizer_source):
    import transformers

    def run_training(resume_from=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            n_embd=16, n_layer=1, n_head=2, vocab_size=11, n_positions=32
        )
        model = transformers.GPT2LMHeadModel(config)
        args = transformers.TrainingArguments(
            tmp_path,
            max_steps=8,
            save_steps=3,
            learning_rate=1e-2,
            weight_decay=0.1,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to="none",
        )
        trainer_kwargs = {"optimizers": (optimizer_for(model, args, **OPTIONS), None)}
        if optimizer_source == "factory":
            trainer_kwargs = {"optimizer_cls_and_kwargs": for_trainer(args, **OPTIONS)}
        if optimizer_source == "class":
            trainer_kwargs = {"optimizer_cls_and_kwargs": (MiMuon, {"lr": 0.02, **OPTIONS})}
        data = [{"input_ids": make_batch(i), "labels": make_batch(i)} for i in range(16)]
        trainer = transformers.Trainer(model, args, train_dataset=data, **trainer_kwargs)
        trainer.train(resume_from_checkpoint=resume_from)
        return model, trainer.optimizer.optimizer

    (model, optimizer), resumed = run_training(), run_training(str(tmp_path / "checkpoint-3"))
    assert optimizer.state[model.transformer.h[0].mlp.c_fc.weight]["step"] == 8
    assert_bitwise_equal(resumed[0], model)
    assert resumed[1].report() == optimizer.report()


def test_optimizer_for_inherits_training_arguments(tmp_path):
    import transformers

    args = transformers.TrainingArguments(
        tmp_path, learning_rate=3e-4, weight_decay=0.1, adam_beta2=0.98
    )
    (group,) = optimizer_for(Net(), args, tau=0).param_groups
    expected = {"lr": 3e-4, "weight_decay": 0.1, "adamw_betas": (0.9, 0.98), "tau": 0}
    assert group.items() >= (expected | {"lr_scaling": "match_rms_adamw"}).items()


def test_optim_args_are_applied(tmp_path):
    import transformers

    optim_args = (
        "nesterov=true, adamw_betas=(0.8, 0.9),tau=1e-6,ns_dtype=float64,adamw=['up.*','down.b*'],"
    )
    args = transformers.TrainingArguments(tmp_path, optim_args=optim_args)
    optimizer = optimizer_for(Net(), args, tau=0)
    expected = {"nesterov": True, "adamw_betas": (0.8, 0.9), "tau": 0, "ns_dtype": "float64"}
    assert optimizer.param_groups[0].items() >= expected.items()
    assert get_routes_by_name(optimizer)["up.weight"][0] == "adamw"
    args.optim_args = "nestrov=true"
    with pytest.raises(ValueError, match=r"optim_args .* 'nestrov=true'"):
        optimizer_for(Net(), args)


def make_small_llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50257, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_model_init_optimizer_uses_arguments_of_each_trial(tmp_path):
    import transformers

    args = transformers.TrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, report_to="none", save_strategy="no"
    )
    data = [{"input_ids": make_batch(i), "labels": make_batch(i)} for i in range(8)]
    trainer = transformers.Trainer(
        args=args,
        model_init=make_small_llama,
        train_dataset=data,
        optimizer_cls_and_kwargs=for_trainer(args),
    )
    for lr in (1e-3, 1e-2):
        trainer.args.learning_rate = lr  # as a hyperparameter search sets it
        trainer.train()
        optimizer = trainer.optimizer.optimizer
        assert optimizer.defaults["lr"] == lr
        assert optimizer.state[trainer.model.model.layers[0].mlp.up_proj.weight]["step"] == 1


def test_for_trainer_optimizes_lora_adapters_added_by_trl(tmp_path):
    import datasets
    import peft
    import transformers
    import trl

    args = trl.SFTConfig(
        tmp_path,
        max_steps=2,
        learning_rate=1e-2,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    trainer = trl.SFTTrainer(
        make_small_llama(),
        args,
        train_dataset=datasets.Dataset.from_dict({"text": ["One short line of text."] * 16}),
        processing_class=transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"),
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=["lm_head"]),
        optimizer_cls_and_kwargs=for_trainer(args),
    )
    trainer.train()
    rows = trainer.optimizer.optimizer.report().rows
    assert [row.route for row in rows] == ["mimuon"] * 14 + ["adamw"]
    assert all(row.orthogonalized_steps for row in rows[:14])
    assert all(p.any() for name, p in trainer.model.named_parameters() if "lora_B" in name)


def test_optimizer_created_before_lora_adapters_warns_of_missing_gradients():
    import peft

    optimizer = MiMuon(model := Net(), lr=0.02)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up"]))
    with pytest.warns(UserWarning, match="found no gradient.*for_trainer"):
        train(model, optimizer, range(2))


def test_lightning_cli_matches_manual_training_loop(monkeypatch):
    import lightning
    from lightning.pytorch.cli import LightningCLI, OptimizerCallable

    class Module(lightning.LightningModule):
        def __init__(self, optimizer: OptimizerCallable):
            super().__init__()
            self.net, self.optimizer = Net(), optimizer

        def training_step(self, step, _):
            return compute_loss(self.net, int(step))

        def configure_optimizers(self):
            return self.optimizer(self)

    monkeypatch.setattr("sys.argv", ["train.py"])
    options = ["--model.optimizer=mimuon.adapters.torch.MiMuon", "--model.optimizer.lr=0.02"]
    options += ["--model.optimizer.nesterov=true", "--model.optimizer.tau=1e-9"]
    trainer_options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    cli = LightningCLI(
        Module,
        args=options,
        run=False,
        auto_configure_optimizers=False,
        save_config_callback=None,
        trainer_defaults=trainer_options | {"max_epochs": 1, "accelerator": "cpu"},
    )
    cli.trainer.fit(cli.model, torch.utils.data.DataLoader(range(3)))
    train(
        expected_model := Net(), MiMuon(expected_model, lr=0.02, nesterov=True, tau=1e-9), range(3)
    )
    assert_bitwise_equal(cli.model.net, expected_model)


def test_lightning_trainer_resumes_bit_exactly(tmp_path):
    import lightning

    def run_training(epoch_count, resume_from=None):
        trainer_options = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_checkpointing": False,
        }
        trainer = lightning.Trainer(max_epochs=epoch_count, accelerator="cpu", **trainer_options)
        trainer.fit(
            module := make_lightning_module(**OPTIONS),
            torch.utils.data.DataLoader(range(3)),
            ckpt_path=resume_from,
        )
        trainer.save_checkpoint(tmp_path / f"{epoch_count}.ckpt")
        return module.net

    run_training(1)
    train(expected_model := Net(), MiMuon(expected_model, lr=0.02, **OPTIONS), [0, 1, 2] * 3)
    assert_bitwise_equal(run_training(3, tmp_path / "1.ckpt"), expected_model)


def test_accelerate_resumes_bit_exactly_with_mixed_precision_and_accumulation(tmp_path):
    import accelerate

    def run_training(start_step):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()  # clears an earlier trainer's data loader
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2
        )
        model, optimizer = accelerator.prepare(net := Net(), MiMuon(net, lr=0.02, **OPTIONS))
        if start_step:
            accelerator.load_state(tmp_path)
        for step in range(start_step, 16):
            if step == 6 and not start_step:
                accelerator.save_state(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(compute_loss(model, step))
                optimizer.step()
                optimizer.zero_grad()
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        assert optimizer.state[net.up.weight]["step"] == 8
        return net

    assert_bitwise_equal(run_training(0), run_training(6))


def test_compiled_training_step_resumes_bit_exactly(tmp_path):
    def run_training(start_step):
        model = Net()
        compiled = torch.compile(model, backend="aot_eager")
        optimizer = MiMuon(compiled, lr=0.02, **OPTIONS)
        optimizer.step = torch.compile(optimizer.step)
        if start_step:
            for component, saved in zip(
                (model, optimizer), torch.load(tmp_path / "saved", weights_only=True)
            ):
                component.load_state_dict(saved)
        else:
            train(compiled, optimizer, range(3))
            torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "saved")
        train(compiled, optimizer, range(3, 8))
        return model

    assert_bitwise_equal(run_training(0), run_training(3))


@pytest.mark.parametrize("has_loss_per_dataset", [False, True])
def test_for_trainer_optimizes_loss_params(tmp_path, has_loss_per_dataset):
    """sentence-transformers keeps such a loss, with the model inside it, in `trainer.loss`."""
    import transformers

    model = Net()
    loss = torch.nn.ModuleDict({"model": model, "classifier": torch.nn.Linear(4, 3)})
    args = transformers.TrainingArguments(tmp_path, learning_rate=0.01, report_to="none")
    trainer = transformers.Trainer(model, args, optimizer_cls_and_kwargs=for_trainer(args))
    trainer.loss = {"first": loss, "second": loss} if has_loss_per_dataset else loss
    optimizer, before = trainer.create_optimizer(), loss.classifier.weight.detach().clone()
    loss.classifier(torch.ones(4)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(loss.classifier.weight, before - 0.01)
