"""The documented recipes for frameworks that pass parameters without their model.

Routing needs the model, so each recipe passes it to the optimizer.
"""

import pickle

import numpy as np
import pytest
import skorch
import torch

from mimuon.adapters.torch import MiMuon

from .small_model import (
    Net,
    assert_bitwise_equal,
    compute_loss,
    get_routes_by_name,
    make_batch,
    train,
)

pytestmark = pytest.mark.slow


class MiMuonNet(skorch.NeuralNetClassifier):
    def get_params_for_optimizer(self, prefix, named_parameters):
        args, options = super().get_params_for_optimizer(prefix, named_parameters)
        return args, options | {"model": self.module_}


def test_skorch_recipe_keeps_routes_and_trains():
    net = MiMuonNet(Net, optimizer=MiMuon, lr=0.02, criterion=torch.nn.CrossEntropyLoss, verbose=0)
    net.set_params(train_split=None, max_epochs=40).fit(make_batch(0), (make_batch(0) * 3 + 1) % 11)
    assert get_routes_by_name(net.optimizer_) == get_routes_by_name(MiMuon(Net(), lr=0.02))
    assert net.history[-1, "train_loss"] < net.history[0, "train_loss"] - 0.5
    assert pickle.loads(pickle.dumps(net)).optimizer_.report() == net.optimizer_.report()


def test_stable_baselines3_recipe_keeps_routes_after_reload(tmp_path):
    from stable_baselines3 import PPO

    short_run_kwargs = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "device": "cpu"}
    agent = PPO(
        "MlpPolicy",
        "CartPole-v1",
        0.005,
        policy_kwargs={"optimizer_class": MiMuon},
        **short_run_kwargs,
    )
    agent.policy.optimizer = MiMuon(agent.policy, lr=0.005)
    agent.learn(16).save(tmp_path / "agent")

    report = PPO.load(tmp_path / "agent", device="cpu").policy.optimizer.report()
    assert report == agent.policy.optimizer.report()
    hidden_names = [row.name for row in report.rows if row.orthogonalized_steps == 2]
    assert [name.partition(".")[0] for name in hidden_names] == ["mlp_extractor"] * 4
    assert np.isclose(report.lr, 0.005)


def test_hydra_config_matches_direct_construction():
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    config = OmegaConf.create("""
        _target_: mimuon.adapters.torch.MiMuon
        lr: 2e-2
        adamw_betas: [0.8, 0.9]
        adamw: ["down.*"]
        split: {"up.weight": [12, 8]}
    """)
    optimizer = instantiate(config, Net())
    options = {"adamw_betas": (0.8, 0.9), "adamw": ["down.*"], "split": {"up.weight": (12, 8)}}
    assert_bitwise_equal(optimizer, MiMuon(Net(), lr=0.02, **options))


def test_mmengine_runner_matches_manual_training_loop(tmp_path):
    from mmengine.model import BaseModel
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, step, mode):
            return {"loss": compute_loss(self.net, int(step))}

    model = Model()
    Runner(
        model,
        str(tmp_path),
        torch.utils.data.DataLoader([{"step": step} for step in range(3)]),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper=OptimWrapper(MiMuon(model, lr=0.02)),
        log_level="ERROR",
    ).train()
    train(reference_model := Net(), MiMuon(reference_model, lr=0.02), range(3))
    assert_bitwise_equal(model.net.cpu(), reference_model)
