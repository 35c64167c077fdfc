"""Compares MiMuon with torch's Muon: equal on a large text, and better on 300 digit images."""

import argparse
import unicodedata
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.nn import functional as F
from tqdm import trange

from mimuon.adapters.plot import plot_reports
from mimuon.adapters.torch import MiMuon

from .digits import MLP, load_shuffled_digits
from .small_gpt import SmallGPT, compute_next_byte_loss, encode_text, load_python_documentation

CONTEXT_LENGTH, MIN_BYTES = 64, 2000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_mimuon_optimizers(model):
    """Return MiMuon, with the Nesterov momentum and learning rate scaling of torch's Muon."""
    return [MiMuon(model, lr=0.02, nesterov=True, lr_scaling="original")]


def make_muon_optimizers(model):
    """Return torch's Muon for the hidden matrices, and AdamW for the other parameters."""
    hidden = {name: p for name, p in model.blocks.named_parameters() if p.ndim == 2}
    other_params = [
        p for name, p in model.named_parameters() if name.removeprefix("blocks.") not in hidden
    ]
    return [
        torch.optim.Muon(hidden.values(), lr=0.02, weight_decay=0),
        torch.optim.AdamW(other_params, lr=1e-3, betas=(0.9, 0.95), weight_decay=0),
    ]


OPTIMIZER_FACTORIES = {"Muon": make_muon_optimizers, "MiMuon": make_mimuon_optimizers}


def train_model(optimizer_name, model, step_count, compute_train_loss, compute_held_out_loss):
    """Train `model`, and return the held-out losses and MiMuon's reports, both by step."""
    optimizers = OPTIMIZER_FACTORIES[optimizer_name](model)
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda t: min((t + 1) / 20, 1, 2 * (1 - t / step_count))
        )
        for optimizer in optimizers
    ]
    losses, reports = {}, {}
    for step in (progress := trange(1, step_count + 1, desc=f"{optimizer_name:6}")):
        model.zero_grad()
        compute_train_loss().backward()
        for optimizer, scheduler in zip(optimizers, schedulers):
            optimizer.step()
            scheduler.step()
        if step % max(1, step_count // 40) == 0 or step == step_count:
            with torch.no_grad():
                losses[step] = compute_held_out_loss().item()
            progress.set_postfix(held_out=f"{losses[step]:.3f}")
            if optimizer_name == "MiMuon":
                reports[step] = optimizers[0].report()
    return losses, reports


def train_on_text(optimizer_name, tokens, step_count, loss_scale=1.0):
    train_size = len(tokens) * 9 // 10
    windows = tokens[:train_size].unfold(0, CONTEXT_LENGTH + 1, 1)
    held_out_windows = tokens[train_size:].unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)
    held_out_windows = held_out_windows[:: len(held_out_windows) // 200 + 1].to(DEVICE)
    torch.manual_seed(0)
    model = SmallGPT(64, context_length=CONTEXT_LENGTH).to(DEVICE)

    def compute_train_loss():
        batch = windows[torch.randint(len(windows), (16,))].to(DEVICE)
        return loss_scale * compute_next_byte_loss(model, batch)

    return train_model(
        optimizer_name,
        model,
        step_count,
        compute_train_loss,
        lambda: compute_next_byte_loss(model, held_out_windows),
    )


def train_on_digits(optimizer_name, step_count, loss_scale=1.0, train_size=300):
    images, labels = (x.to(DEVICE) for x in load_shuffled_digits())
    torch.manual_seed(0)
    model = MLP().to(DEVICE)

    def compute_loss(indices):
        return F.cross_entropy(model(images[indices]), labels[indices])

    def compute_train_loss():
        return loss_scale * compute_loss(torch.randint(train_size, (32,)))

    return train_model(
        optimizer_name,
        model,
        step_count,
        compute_train_loss,
        lambda: compute_loss(slice(train_size, None)),
    )


def read_tokens(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    tokens = encode_text(unicodedata.normalize("NFC", text).rstrip() + "\n")
    if len(tokens) < MIN_BYTES:
        raise SystemExit(f"{path} is too short: training needs {MIN_BYTES} bytes of text or more.")
    return tokens


def plot_held_out_losses(results):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(1, 2), results.items()):
        for (name, (losses, _)), color, width in zip(runs.items(), ("C1", "C0"), (4, 1.8)):
            label = f"{name}, {losses[max(losses)]:.3f}"
            axes.plot(list(losses), list(losses.values()), color, linewidth=width, label=label)
        axes.set(title=title, xlabel="step", ylabel="held-out loss")
        axes.legend()
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's documentation")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--loss-scale", type=float, default=1.0, help="multiplies the loss")
    parser.add_argument(
        "--out", type=Path, default=Path("out"), help="output directory for the plots"
    )
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.loss_scale > 0:
        parser.error("--steps and --loss-scale must be positive")
    tokens = read_tokens(args.text) if args.text else encode_text(load_python_documentation())
    args.out.mkdir(parents=True, exist_ok=True)

    text_runs = {
        name: train_on_text(name, tokens, args.steps, args.loss_scale)
        for name in OPTIMIZER_FACTORIES
    }
    digit_runs = {
        name: train_on_digits(name, args.steps, args.loss_scale) for name in OPTIMIZER_FACTORIES
    }
    results = {
        "A language model, with plenty of text": text_runs,
        "An MLP, with 300 digits": digit_runs,
    }
    for title, runs in results.items():
        print(f"\n{title}\n{runs['MiMuon'][1][args.steps]}")
        for name, (losses, _) in runs.items():
            print(f"{name:6} held-out loss {losses[args.steps]:.3f}")
    plot_held_out_losses(results).savefig(args.out / "loss.png", dpi=110)
    plot_reports(digit_runs["MiMuon"][1]).savefig(args.out / "gaps.png")
    print(f"\nSaved {args.out / 'loss.png'} and {args.out / 'gaps.png'}")


if __name__ == "__main__":
    main()
