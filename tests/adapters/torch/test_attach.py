"""`attach` on real trainers from transformers, TRL and sentence-transformers."""

from unittest.mock import Mock

import pytest
import torch

from mimuon.adapters.huggingface import attach
from mimuon.adapters.torch import MiMuon

from .small_model import Net, WithLoss, assert_bitwise_equal, make_batch

pytestmark = pytest.mark.slow

BASE_ARGUMENTS = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
SHORT_RUN_ARGUMENTS = BASE_ARGUMENTS | {
    "max_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
}


def make_base_trainer(output_directory, cls=None, **arguments):
    import transformers

    args = transformers.TrainingArguments(output_directory, **SHORT_RUN_ARGUMENTS | arguments)
    data = [{"labels": label} for label in make_batch(0)]
    return (cls or transformers.Trainer)(WithLoss(), args, train_dataset=data)


def get_optimized_params(trainer):
    return {x for group in trainer.optimizer.param_groups for x in group["params"]}


def assert_trains_same_params_as_adamw(trainer):
    trainer.create_optimizer()
    initial_values = {x: x.detach().clone() for x in get_optimized_params(trainer)}
    trainer.optimizer = None
    attach(trainer)
    trainer.train()
    assert get_optimized_params(trainer) == initial_values.keys()
    is_changed = [
        not torch.equal(x, initial) for x, initial in initial_values.items() if x.ndim > 1
    ]
    assert sum(is_changed) >= len(is_changed) - 1  # an encoder's pooler gets no gradient
    first_log, second_log = trainer.state.log_history[:2]
    assert (first_log["mimuon/step"], second_log["mimuon/step"]) == (1, 2)
    assert first_log["mimuon/update_ratio"] > 0
    assert len([key for key in first_log if key.startswith("mimuon/")]) <= 12


def make_trl_trainer(algorithm, output_directory, rows, arguments=(), **kwargs):
    import datasets
    import transformers
    import trl

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(
        output_directory / "model"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    config = SHORT_RUN_ARGUMENTS | {"learning_rate": 1e-4, "bf16": False} | dict(arguments)
    return getattr(trl, f"{algorithm}Trainer")(
        str(output_directory / "model"),
        args=getattr(trl, f"{algorithm}Config")(output_directory, **config),
        train_dataset=datasets.Dataset.from_list(rows * 4),
        processing_class=tokenizer,
        **kwargs,
    )


def test_sft_trainer_trains_lora_factors_with_mimuon(tmp_path):
    import peft

    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    trainer = make_trl_trainer("SFT", tmp_path, [{"text": "One short line."}], peft_config=lora)
    assert_trains_same_params_as_adamw(trainer)
    assert {row.route for row in trainer.optimizer.optimizer.report().rows} == {"mimuon"}


def test_dpo_trainer_trains_same_params_as_adamw(tmp_path):
    pair = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}
    assert_trains_same_params_as_adamw(make_trl_trainer("DPO", tmp_path, [pair]))


def test_grpo_trainer_trains_same_params_as_adamw(tmp_path):
    def compute_rewards(completions, **_):
        return [float(sum(text.encode())) for text in completions]

    arguments = {"num_generations": 2, "max_completion_length": 4}
    rows = [{"prompt": "The sky is"}]
    assert_trains_same_params_as_adamw(
        make_trl_trainer("GRPO", tmp_path, rows, arguments, reward_funcs=compute_rewards)
    )


def test_sentence_transformers_loss_params_train_with_adamw(tmp_path):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    model = st.SentenceTransformer("google/bert_uncased_L-2_H-128_A-2", device="cpu")
    loss = SoftmaxLoss(model, 128, 2)
    rows = [{"a": "It rains.", "b": f"It is {word}.", "label": i} for i, word in enumerate("ab")]
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(tmp_path, **SHORT_RUN_ARGUMENTS),
        train_dataset=datasets.Dataset.from_list(rows * 2),
        loss=loss,
    )
    assert_trains_same_params_as_adamw(trainer)
    assert "exp_avg" in trainer.optimizer.state[loss.classifier.weight]


def test_params_other_than_hidden_matrices_match_adamw(tmp_path):
    settings = {"max_steps": 1, "learning_rate": 1e-4, "weight_decay": 10.0, "adam_beta2": 0.9}
    mimuon_trainer, adamw_trainer = (make_base_trainer(tmp_path, **settings) for _ in range(2))
    attach(mimuon_trainer, tau=0)
    mimuon_trainer.train()
    adamw_trainer.train()
    initial_model = Net()
    for name, param in mimuon_trainer.model.named_parameters():
        if name not in ("up.weight", "down.weight"):
            torch.testing.assert_close(
                param, adamw_trainer.model.get_parameter(name), rtol=0, atol=2e-7
            )

    # The matrices decay as much as under AdamW, and step by 0.2 times the recommended lr.
    update = mimuon_trainer.model.up.weight - (1 - 1e-4 * 10) * initial_model.up.weight
    scaled_spectral_norm = torch.linalg.matrix_norm(update, 2).item() / 20**0.5
    assert scaled_spectral_norm == pytest.approx(0.2 * 25 * 1e-4, rel=0.25)


@pytest.mark.parametrize(
    ("lr", "options", "expected"),
    [(2e-5, {}, 5e-4), (5e-4, {}, 5e-3), (1e-2, {}, 4e-2), (2e-5, {"lr": 1e-3}, 1e-3)],
)
def test_matrix_lr_is_recommended_value_unless_overridden(tmp_path, lr, options, expected):
    trainer = make_base_trainer(tmp_path, learning_rate=lr, lr_scheduler_type="constant")
    trainer.args.optim_args = "adamw_betas=(0.8, 0.9),nesterov=false"
    attach(trainer, **options)
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["mimuon/lr"], log["mimuon/adamw_lr"]) == pytest.approx((expected, lr))
    for group in trainer.optimizer.param_groups:
        assert (group["adamw_betas"], group["nesterov"]) == ((0.8, 0.9), False)


def get_first_step_lrs(trainer):
    """Train for one step of the run, and return the matrices' and the AdamW part's lr."""
    import transformers

    class StopAfterFirstStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    trainer.add_callback(StopAfterFirstStep)
    trainer.train()
    report = trainer.optimizer.optimizer.report()
    return report.lr, report.adamw_lr


CONSTANT_LR_ARGUMENTS = {"learning_rate": 1e-4, "lr_scheduler_type": "constant"}


@pytest.mark.parametrize("is_created_before_train", [False, True])
@pytest.mark.parametrize(
    ("arguments", "options", "expected_multiplier"),
    [  # an epoch has 16 batches
        ({"max_steps": 16}, {}, 25),
        ({"max_steps": 36}, {}, 25 / 1.5),
        ({"max_steps": -1, "num_train_epochs": 2.25}, {}, 25 / 1.5),
        ({"max_steps": 16, "gradient_accumulation_steps": 4}, {}, 25 / 2),
        ({"max_steps": -1, "num_train_epochs": 9}, {}, 50 * 48 / 144 / 3),
        ({"max_steps": 480}, {}, 2),
        ({"max_steps": 480}, {"lr": 1e-3}, 10),
    ],
)
def test_matrix_lr_depends_on_run_length(
    tmp_path, is_created_before_train, arguments, options, expected_multiplier
):
    trainer = make_base_trainer(tmp_path, **CONSTANT_LR_ARGUMENTS, **arguments)
    attach(trainer, **options)
    if is_created_before_train:
        trainer.create_optimizer()
    assert get_first_step_lrs(trainer) == pytest.approx((expected_multiplier * 1e-4, 1e-4))


@pytest.mark.parametrize(("step_count", "expected_multiplier"), [(48, 25), (300, 8), (10**5, 4)])
def test_unsized_dataset_counts_as_one_epoch(tmp_path, step_count, expected_multiplier):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"labels": label} for label in make_batch(0))

    trainer = make_base_trainer(tmp_path, max_steps=step_count, **CONSTANT_LR_ARGUMENTS)
    trainer.train_dataset = Stream()
    attach(trainer)
    assert get_first_step_lrs(trainer) == pytest.approx((expected_multiplier * 1e-4, 1e-4))


def test_train_creates_one_data_loader(tmp_path):
    attach(trainer := make_base_trainer(tmp_path))
    trainer.get_train_dataloader = Mock(wraps=trainer.get_train_dataloader)
    trainer.train()
    trainer.get_train_dataloader.assert_called_once()


def test_param_groups_of_trainer_subclass_are_preserved(tmp_path):
    import transformers

    class Layerwise(transformers.Trainer):
        def create_optimizer(self, model=None):
            groups = [{"params": self.model.up.parameters(), "lr": 1e-5}]
            self.optimizer = torch.optim.AdamW([*groups, {"params": self.model.head.parameters()}])

    attach(trainer := make_base_trainer(tmp_path, Layerwise, lr_scheduler_type="constant"))
    trainer.train()
    lrs = {row.name: row.lr for row in trainer.optimizer.optimizer.report().rows}
    expected = {"up.weight": 25e-5, "up.bias": 1e-5, "head.weight": 1e-3, "head.bias": 1e-3}
    assert lrs == pytest.approx(expected)


def test_resumed_run_is_bit_exact(tmp_path):
    def run_training(resume_from=None):
        attach(
            trainer := make_base_trainer(tmp_path, max_steps=4, save_strategy="steps", save_steps=2)
        )
        trainer.train(resume_from)
        return trainer.model

    assert_bitwise_equal(run_training(), run_training(str(tmp_path / "checkpoint-2")))


def test_invalid_arguments_raise_before_trainer_is_modified(tmp_path):
    trainer = make_base_trainer(tmp_path)
    for options, message in [({"tua": 0}, "no option 'tua'"), ({"lr_scaling": "none"}, "pass lr")]:
        with pytest.raises(ValueError, match=message):
            attach(trainer, **options)
    trainer.train()
    assert not isinstance(trainer.optimizer.optimizer, MiMuon)
    with pytest.raises(ValueError, match="already has an optimizer"):
        attach(trainer)
    with pytest.raises(TypeError, match="not a WithLoss"):
        attach(trainer.model)
